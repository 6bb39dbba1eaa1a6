"""The public Python interface."""

import inspect
import signal

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import cudaconvnet
from cudaconvnet import ConvnetError, DivergenceError, Network
from cudaconvnet.data.providers.generated import generate
from cudaconvnet.engine.model import Model
from cudaconvnet.runs import checkpoint, classic_checkpoint
from cudaconvnet.support import pickles
from nets import CLASSIFIER, cfg_pair
from projects import NET, run

PIXELS, LABELS = generate(200, np.random.default_rng(1))
IMAGES = PIXELS.reshape(-1, 3, 32, 32)


def make(**changes):
    settings = {"mean": IMAGES.mean(axis=0), "seed": 3, "minibatch": 16, "device": "cpu", "threads": 1}
    return Network.from_cfg(NET / "layers.cfg", NET / "params.cfg", [(3, 32, 32), 1], **settings | changes)


def weights(net):
    return {key: values.tobytes() for key, values in net.get_weights().items()}


def batch(folder, number):
    contents = pickles.load(folder / f"data_batch_{number}")
    return contents["data"].T, contents["labels"]


class Tensor:
    """Offers nothing but DLPack."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def test_the_public_names():
    assert dir(cudaconvnet) == ["ConvnetError", "ConvnetWarning", "DivergenceError", "Epoch", "Network"]
    assert [name for name, _ in inspect.getmembers(Network) if not name.startswith("_")] == [
        *["cfg", "evaluate", "features", "fit", "from_cfg", "from_torch", "get_weights", "label_names"],
        *["layers", "load", "metrics", "override", "predict", "save", "set_weights", "to_torch"],
    ]


def test_it_learns_from_cases_sorted_by_class(device):
    order, net = np.argsort(LABELS), make(device=device)
    epochs = net.fit(IMAGES[order], np.array(LABELS)[order], epochs=30, test=(IMAGES, LABELS))
    assert [epoch.number for epoch in epochs] == list(range(1, 31))
    assert epochs[-1].train["logprob"][0] < epochs[0].train["logprob"][0]
    cost, error = net.evaluate(IMAGES, LABELS)["logprob"]
    assert (cost, error) == epochs[-1].test["logprob"] and error < 0.5
    probabilities = net.predict(IMAGES)
    assert np.mean(probabilities.argmax(axis=1) != LABELS) == pytest.approx(error)
    assert -np.log(probabilities[np.arange(200), LABELS]).mean() == pytest.approx(cost, rel=1e-4)


def test_fit_without_shuffling_equals_the_command(project):
    saved = project.train("--train-range=1", "--epochs=3").saved
    net = make(seed=7, mean=pickles.load(project.data / "batches.meta")["data_mean"])
    net.fit(*batch(project.data, 1), epochs=3, shuffle=False)
    assert weights(net).items() <= {key: values.tobytes() for key, values in saved.state.items()}.items()


@pytest.mark.parametrize("multiview", [False, True])
def test_a_loaded_run_gives_its_own_test_result(project, multiview):
    result = project.train("--data-provider=cifar-cropped", f"--multiview-test={multiview:d}")
    net, (pixels, labels) = Network.load(result.folder, device="cpu"), batch(project.data, 6)
    expected = result.saved.test_history[-1].costs["logprob"]
    for images in (pixels, pixels.astype(np.float64)):
        assert net.evaluate(images, labels, multiview=multiview)["logprob"] == pytest.approx(expected)
        right = net.predict(images, multiview=multiview)[np.arange(len(labels)), labels]
        assert -np.log(right).mean() == pytest.approx(expected[0], rel=1e-5)
    assert net.label_names[0] == "generated warm rows"


def test_saving_loading_and_other_nets_do_not_disturb_training(tmp_path, device):
    unbroken, other, net = make(device=device), make(device=device, seed=4), make(device=device)
    unbroken.fit(IMAGES, LABELS, epochs=3)
    net.fit(IMAGES, LABELS)
    other.fit(IMAGES, LABELS)
    net.predict(IMAGES.astype(np.float32))
    net.fit(IMAGES, LABELS)
    net.save(tmp_path / "net")
    net = Network.load(tmp_path / "net", device=device, threads=1)
    assert net.fit(IMAGES, LABELS)[0].number == 3
    assert weights(net) == weights(unbroken) != weights(other)


def test_the_command_goes_on_from_a_saved_net(project):
    net = make()
    net.fit(IMAGES, LABELS, epochs=2)
    net.save(project.folder / "net")
    flags = [flag for flag in project.flags if not flag.startswith("--layer")]
    assert run("-f", project.folder / "net", *flags, "--epochs=3").saved.position[:2] == (3, 3)


def test_any_array_type_gives_the_same_result():
    net = make()
    expected = net.predict(IMAGES)
    for images in (
        PIXELS,
        np.asfortranarray(IMAGES),
        IMAGES.astype(np.int64),
        Tensor(IMAGES),
        IMAGES.tolist(),
    ):
        assert_allclose(net.predict(images), expected, atol=1e-6)
    assert net.evaluate(Tensor(IMAGES), Tensor(np.array(LABELS))) == net.evaluate(IMAGES, LABELS)


def test_more_cases_than_one_data_batch(monkeypatch):
    expected = make().predict(IMAGES)
    monkeypatch.setattr("cudaconvnet.data.arrays._CASES_PER_BATCH", 64)
    net = make()
    assert_allclose(net.predict(IMAGES), expected, atol=1e-6)
    epoch = net.fit(IMAGES, LABELS, test=(IMAGES.astype(np.float32), LABELS), rate_factor=0)[0]
    assert epoch.test["logprob"][0] == pytest.approx(
        -np.log(expected[np.arange(200), LABELS]).mean(), rel=1e-5
    )


@pytest.mark.parametrize(
    ("side", "rest", "used"), [(1, 2, False), (1, 16, True), (2, 3, False), (2, 4, True)]
)
def test_a_last_minibatch_too_small_for_batch_statistics_is_left_out(tmp_path, side, rest, used):
    layers = "data data dataIdx=0\nnorm batchnorm inputs=data\nscores fc inputs=norm outputs=10" + CLASSIFIER
    files = [tmp_path / "layers.cfg", tmp_path / "params.cfg"]
    for file, cfg in zip(files, cfg_pair(layers), strict=True):
        file.write_text(cfg.text)
    nets = [Network.from_cfg(*files, [(3, side, side), 1], seed=1, device="cpu") for _ in range(2)]
    for net, cases in zip(nets, (128, 128 + rest), strict=True):
        net.fit(IMAGES[:cases, :, :side, :side] / 255, LABELS[:cases], epochs=2, shuffle=False)
    assert (weights(nets[0]) != weights(nets[1])) == used


def test_features_and_weights():
    net = make()
    net.predict(IMAGES)
    matrix = np.random.default_rng(0).normal(size=(16, 10))
    net.set_weights({"scores/weights/0": matrix, "scores/biases": np.ones((1, 10))})
    hidden = net.features("hidden", IMAGES)
    assert hidden.shape == (200, 16) and hidden.min() == 0 < hidden.max()
    assert_allclose(net.features("scores", IMAGES), hidden @ matrix + 1, atol=1e-5)
    net.get_weights()["scores/biases"][:] = 5
    assert_array_equal(net.get_weights()["scores/biases"], 1)


def test_callbacks_may_change_the_net_and_stop_it():
    net, seen = make(), []

    def watch(epoch):
        seen.append(weights(net)["conv/weights/0"])
        if epoch.number == 2:
            net.override("conv.epsW=0")
        return epoch.number == 3

    assert len(net.fit(IMAGES, LABELS, epochs=9, callbacks=[watch])) == 3
    assert seen[0] != seen[1] == seen[2]


def test_after_divergence_the_last_finite_weights_remain():
    net = make()
    net.fit(IMAGES, LABELS)
    before = weights(net)
    with pytest.raises(DivergenceError, match="layer '"):
        net.fit(IMAGES, LABELS, rate_factor=1e12)
    assert weights(net) == before
    assert net.fit(IMAGES, LABELS)[0].number == 2


def test_ctrl_c_raises_and_keeps_what_was_learnt(monkeypatch, tmp_path):
    net, usual = make(), Model.finish
    monkeypatch.setattr(Model, "finish", lambda self: signal.raise_signal(signal.SIGINT) or usual(self))
    with pytest.raises(KeyboardInterrupt):
        net.fit(IMAGES, LABELS, epochs=9)
    net.save(tmp_path / "net")
    assert checkpoint.load(tmp_path / "net").position.epoch == 1


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda net: net.fit(IMAGES), "needs 2 arrays"),
        (lambda net: net.fit(IMAGES, LABELS, 5), "epochs=5"),
        (lambda net: net.fit(IMAGES, LABELS, IMAGES, LABELS), "4 were given"),
        (lambda net: net.fit(IMAGES, LABELS, test=(IMAGES, LABELS, 5)), "3 were given"),
        (lambda net: net.fit(IMAGES, LABELS, epochs=3, total_epochs=2), "total_epochs"),
        (lambda net: net.predict(IMAGES, LABELS, True), "3 were given"),
        (lambda net: net.fit(IMAGES, LABELS[1:]), r"\[200, 199\]"),
        (lambda net: net.fit(IMAGES, np.add(LABELS, 1)), "start from 1"),
        (lambda net: net.fit(IMAGES, LABELS, rate_factor=-1), "rate_factor"),
        (lambda net: net.predict(IMAGES.transpose(0, 2, 3, 1)), "channels come first"),
        (lambda net: net.predict(PIXELS.T), r"\(cases, 3072\), found \(3072, 200\)"),
        (lambda net: net.predict(IMAGES[0]), "expected shape"),
        (lambda net: net.predict(IMAGES[:0]), "positive number of cases"),
        (lambda net: net.predict(IMAGES * np.nan), "finite"),
        (lambda net: net.predict("cat.png"), "cat.png: No such file"),
        (lambda net: net.predict({"cat": 1}), "real numbers"),
        (lambda net: net.predict(IMAGES, multiview=True), "crops"),
        (lambda net: net.features("hiden", IMAGES), "hidden"),
        (lambda net: net.set_weights({"conv/biases": [1]}), r"\(8, 1\)"),
        (lambda net: net.set_weights({"conv/biases": np.full((8, 1), np.inf)}), "finite"),
        (lambda net: net.override("hidden.outputs=3"), "fixed"),
        (lambda net: net.save(NET / "no" / "folder"), "cannot write"),
        (lambda _: make(mean=np.zeros((32, 32, 3))), "the mean must be"),
        (lambda _: make(minibatch=0), "must be"),
        (lambda _: make(device="tpu"), "auto, cpu, cuda"),
        (lambda _: Network.load(NET / "layers.cfg"), "not a pickle"),
    ],
)
def test_bad_input(action, message):
    with pytest.raises(ConvnetError, match=message):
        action(make())


SCHEDULED = {"overrides": ["*.schedW=cosine[warmup=0.2]"]}


def test_a_loop_of_fits_with_its_whole_length_equals_one_fit(tmp_path):
    whole, parts = make(**SCHEDULED), make(**SCHEDULED)
    whole.fit(IMAGES, LABELS, epochs=4)
    parts.fit(IMAGES, LABELS, total_epochs=4)
    parts.fit(IMAGES, LABELS, total_epochs=4)
    parts.save(tmp_path / "net")
    parts = Network.load(tmp_path / "net", device="cpu", threads=1)
    parts.fit(IMAGES, LABELS, epochs=2)
    assert weights(parts) == weights(whole)


def test_a_fit_past_the_schedules_length_is_refused():
    net = make(**SCHEDULED)
    net.fit(IMAGES, LABELS)
    before = weights(net)
    with pytest.raises(ConvnetError, match=r"layer 'conv'.*total_epochs"):
        net.fit(IMAGES, LABELS)
    assert weights(net) == before
    assert net.fit(IMAGES, LABELS, total_epochs=2)[0].number == 2

    net = make()
    net.fit(IMAGES, LABELS)
    net.override("scores.schedW=linear")
    with pytest.raises(ConvnetError, match=r"layer 'scores'.*total_epochs"):
        net.fit(IMAGES, LABELS)


@pytest.mark.parametrize("use", ["predict", "features", "evaluate"])
def test_overflow_is_an_error(use):
    net = make()
    net.set_weights({key: values * 1e20 for key, values in net.get_weights().items()})
    arguments = {"predict": [IMAGES], "features": ["scores", IMAGES], "evaluate": [IMAGES, LABELS]}
    with pytest.raises(ConvnetError, match="overflow"):
        getattr(net, use)(*arguments[use])


def modern(**changes):
    files = NET / "modern-layers.cfg", NET / "modern-params.cfg"
    return Network.from_cfg(*files, [(3, 32, 32), 1], seed=3, minibatch=16, device="cpu", **changes)


def test_features_are_the_layers_own_where_a_sum_follows():
    net = Network.from_cfg(
        *(NET.with_name("modern") / name for name in ("layers.cfg", "params.cfg")), [(3, 32, 32), 1]
    )
    net.fit(IMAGES, LABELS)
    branch, shortcut, block = (net.features(name, IMAGES) for name in ("norm1", "norm0", "block"))
    assert_allclose(np.tanh(branch + shortcut), block, atol=2e-2 if net._device.gpu >= 0 else 1e-5)


def test_rates_of_0_freeze_the_statistics_that_a_net_has():
    frozen = ["*.epsW=0", "*.epsB=0"]
    trained, given = modern(), modern(overrides=frozen)
    trained.fit(IMAGES, LABELS)
    before = weights(trained)
    given.set_weights(trained.get_weights())
    trained.override(*frozen)
    for net in (trained, given):
        net.fit(IMAGES[:50], LABELS[:50])
        assert weights(net) == before


def test_raw_pixels_need_a_mean_where_the_checkpoint_has_none(project):
    saved, file = project.train().saved, project.folder / "classic"
    file.write_bytes(classic_checkpoint.dumps(saved))
    pixels, mean = batch(project.data, 6)[0], saved.data.inputs[0].mean
    with pytest.raises(ConvnetError, match="mean=0 if there was none"):
        Network.load(file, device="cpu").predict(pixels)
    expected = Network.load(saved.path, device="cpu").predict(pixels)
    assert np.array_equal(Network.load(file, device="cpu", mean=mean).predict(pixels), expected)
    centred = pixels - mean.reshape(pixels.shape[1:])
    assert np.array_equal(Network.load(file, device="cpu").predict(centred), expected)
