"""`Network` as a notebook uses it: on loaders, folders and pictures; printed, pickled and copied."""

import copy
import pickle
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import ExifTags, Image

from cudaconvnet import ConvnetError, Network
from cudaconvnet.data.providers.generated import generate
from projects import NET, run

PIXELS, LABELS = generate(40, np.random.default_rng(1))
IMAGES, LABELS = PIXELS.reshape(-1, 3, 32, 32), np.array(LABELS)
PICTURES = [Image.fromarray(image.transpose(1, 2, 0)) for image in IMAGES]
TEXTS = [(NET / name).read_text() for name in ("layers.cfg", "params.cfg")]
NAMES = list("jihgfedcba")


def make(shape=(3, 32, 32), **changes):
    settings = {"mean": 100, "seed": 3, "minibatch": 16, "device": "cpu", "threads": 1}
    return Network.from_cfg(*TEXTS, [shape, 1], **settings | changes)


def weights(net):
    return {key: values.tobytes() for key, values in net.get_weights().items()}


class Dataset:
    """As PyTorch's, which need not raise IndexError."""

    def __init__(self, cases=IMAGES, labels=LABELS, **attributes):
        self.cases, self.labels, self.reads = cases, labels, 0
        vars(self).update(attributes)

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, number):
        self.reads += 1
        return self.cases[number % len(self)], int(self.labels[number % len(self)])


def batches(size=13):
    """The last has one case."""
    return [(IMAGES[first : first + size], LABELS[first : first + size]) for first in range(0, 40, size)]


def in_one_buffer():
    buffer = np.empty_like(IMAGES[:10])
    for images, labels in batches(10):
        buffer[:] = images
        yield [buffer, labels.tolist()]


SOURCES = {
    "dataset": Dataset,
    "dataset of pictures": lambda: Dataset(PICTURES),
    "list of batches": batches,
    "two batches": lambda: batches(20),
    "list of cases": lambda: list(zip(PIXELS, LABELS, strict=True)),
    "generator": in_one_buffer,
    "with more parts": lambda: [(*batch, ["id"] * len(batch[1])) for batch in batches()],
    "batches of pictures": lambda: iter([(PICTURES[:2], LABELS[:2]), (PICTURES[2:], LABELS[2:])]),
}


@pytest.fixture(scope="module")
def fitted():
    net = make()
    return net, net.fit(IMAGES, LABELS, epochs=2, test=(IMAGES, LABELS), progress=False)


@pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES.keys())
def test_every_source_gives_what_its_arrays_give(fitted, source, monkeypatch):
    monkeypatch.setattr("cudaconvnet.data.loaders._CHUNK_BYTES", 50_000)
    (expected, epochs), net = fitted, make()
    assert net.fit(source(), epochs=2, test=source()) == epochs and weights(net) == weights(expected)
    assert net.evaluate(source())["logprob"] == pytest.approx(epochs[-1].test["logprob"])
    assert_allclose(net.predict(source()), expected.predict(IMAGES), atol=1e-6)
    assert net.metrics(source()).accuracy == pytest.approx(1 - epochs[-1].test["logprob"][1])


def test_batches_and_pictures_without_labels(fitted):
    net, parts = fitted[0], [images for images, _ in batches()]
    expected = net.predict(IMAGES)
    for source in parts, iter(parts), list(IMAGES), map(list, parts), PICTURES, iter(PICTURES):
        assert_allclose(net.predict(source), expected, atol=1e-6)
    assert_allclose(net.predict(PICTURES[0]), expected[:1], atol=1e-6)
    assert_allclose(net.features("hidden", PICTURES), net.features("hidden", IMAGES), atol=1e-5)
    assert net.evaluate(PICTURES, LABELS) == net.evaluate(IMAGES, LABELS)


def test_a_data_set_is_read_anew_in_each_epoch_and_the_test_once():
    train, test = Dataset(), Dataset()
    make().fit(train, epochs=3, test=test)
    assert (train.reads, test.reads) == (120, 40)


def test_a_large_epoch_goes_in_whole_minibatches(monkeypatch):
    monkeypatch.setattr("cudaconvnet.network._MOST_BATCH_BYTES", 60_000)
    whole, parts = make(), make()
    whole.fit(IMAGES, LABELS, shuffle=False)
    parts.fit(Dataset(), shuffle=False)
    assert weights(parts) == weights(whole) and len(parts._run.train_history) == 3


def test_a_data_sets_classes_are_matched_by_name():
    net = make(label_names=NAMES)
    assert net.evaluate(Dataset(labels=9 - LABELS, classes=sorted(NAMES))) == net.evaluate(IMAGES, LABELS)
    with pytest.raises(ConvnetError, match="lack 'cat'"):
        net.evaluate(Dataset(classes=["cat", "a"]))
    new = make()
    new.fit(Dataset(classes=NAMES))
    assert new.label_names == tuple(NAMES)


@pytest.fixture
def photos(tmp_path):
    for number, picture in enumerate(PICTURES):
        (tmp_path / "photos" / NAMES[number % 10]).mkdir(parents=True, exist_ok=True)
        picture.save(tmp_path / "photos" / NAMES[number % 10] / f"{number:02}.png")
    return tmp_path / "photos"


def test_a_folder(photos, tmp_path):
    files = sorted(photos.glob("*/*"))
    order = np.array([int(file.stem) for file in files])
    net, twin = make(label_names=NAMES), make()
    assert net.fit(photos, epochs=2) == twin.fit(IMAGES[order], order % 10, epochs=2)
    assert net.evaluate(str(photos)) == twin.evaluate(IMAGES[order], order % 10)
    assert_array_equal(net.predict(photos), twin.predict(IMAGES[order]))
    assert_array_equal(net.predict(files), net.predict(photos))
    with pytest.raises(ConvnetError, match="no class 'a'"):
        twin.fit(photos)  # it has learnt numbers, and the folder's order may be another


def test_a_new_net_takes_a_folders_classes_and_its_test_part(photos, tmp_path):
    for part in "train", "val":
        shutil.copytree(photos, tmp_path / "parts" / part)
    net = make(mean=None, overrides=["conv.epsW=0"])
    (epoch,) = net.fit(tmp_path / "parts")
    assert net.label_names == tuple(sorted(NAMES)) and epoch.test == net.evaluate(photos)
    assert net.fit(tmp_path / "parts" / "train", test=photos)[0].test == net.evaluate(photos)
    net.save(tmp_path / "net")
    assert "Accuracy" in run("evaluate", tmp_path / "net", photos, "--device=cpu").out
    shutil.rmtree(photos / "a")
    with pytest.raises(ConvnetError, match="has 9 classes, and the net has 10"):
        make().fit(photos)


@pytest.mark.parametrize(
    ("name", "mode"), [("a.jpg", "RGB"), ("a.png", "RGBA"), ("a.png", "P"), ("a.png", "L")]
)
def test_an_image_is_read_as_its_file_and_stays_as_it_was(fitted, tmp_path, name, mode):
    net, exif = fitted[0], Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    PICTURES[0].resize((200, 150)).convert(mode).save(tmp_path / name, exif=exif)
    expected = net.predict(tmp_path / name)
    with Image.open(tmp_path / name) as opened, (tmp_path / name).open("rb") as file:
        assert_array_equal(net.predict(opened), expected)
        unnamed = Image.open(file)
        found = net.predict([unnamed, opened.copy()])
        assert_allclose(found, np.repeat(expected, 2, 0), atol=0.01 if name == "a.jpg" else 1e-6)
        assert (opened.size, opened.mode) == (unnamed.size, unnamed.mode) == ((200, 150), mode)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda net: net.evaluate(iter([])), "only once"),
        (lambda net: net.evaluate(iter(IMAGES)), "needs 2 parts"),
        (lambda net: net.evaluate([(IMAGES, LABELS[1:])]), r"\[40, 39\]"),
        (lambda net: net.evaluate(PICTURES, LABELS[1:]), r"\[40, 39\]"),
        (lambda net: net.evaluate(iter([{"image": IMAGES}])), "found a dict"),
        (lambda net: net.predict(Dataset(IMAGES / 255)), "from 0 to 255.*ToTensor"),
        (lambda net: net.predict(Dataset(IMAGES.transpose(0, 2, 3, 1))), "channels come first"),
        (lambda net: net.predict(Dataset(IMAGES[:, :, :8, :8])), r"found \(1, 3, 8, 8\)"),
        (lambda net: net.predict(NET), "no pictures in"),
        (lambda net: net.evaluate("nowhere"), "nowhere does not exist"),
        (lambda _: make((1, 32, 32), overrides=["conv.channels=1"]).predict(list(IMAGES)), "expected shape"),
        (lambda _: Network.from_cfg("[data]\ntype=dta", shapes=[3]), "the cfg text, line 2"),
    ],
)
def test_bad_input(fitted, action, message):
    with pytest.raises(ConvnetError, match=message):
        action(fitted[0])


def test_data_without_an_end_is_refused(monkeypatch):
    monkeypatch.setattr("cudaconvnet.data.loaders._CHUNK_BYTES", 1)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1 << 20))
    with pytest.raises(ConvnetError, match="if the data has an end"):
        make().fit((IMAGES, LABELS) for _ in iter(int, 1))


def test_a_cfg_as_text_equals_its_files_and_is_kept(tiny_data, tmp_path):
    files = Network.from_cfg(NET / "layers.cfg", NET / "params.cfg", [(3, 32, 32), 1], seed=3, device="cpu")
    assert weights(make()) == weights(files) and make().cfg == TEXTS[0]
    make().save(tmp_path / "net")
    result = run("-f", tmp_path / "net", f"--data-path={tiny_data}", f"--save-path={tmp_path}", "--epochs=1")
    assert result.saved.position.epoch == 1


@pytest.mark.parametrize("in_notebook", [False, True])
def test_fit_shows_progress(capsys, monkeypatch, in_notebook):
    if in_notebook:
        monkeypatch.setitem(sys.modules, "ipykernel", None)
    loss, error = make().fit(IMAGES, LABELS, epochs=2, test=(IMAGES, LABELS))[-1].test["logprob"]
    out, err = capsys.readouterr()
    text, other = (out, err) if in_notebook else (err, out)
    assert "Epoch 2/2: loss " in text and f"; test loss {loss:.4f}, accuracy {1 - error:.2%}\n" in text
    assert (" left" in text) == in_notebook and not other
    make().fit(IMAGES, LABELS, progress=False)
    assert capsys.readouterr() == ("", "")


def test_it_prints_as_a_table(fitted):
    title, *rows = repr(fitted[0]).splitlines()
    assert title.startswith("Network after 2 epochs") and rows[0].startswith("Layer")
    assert ["conv", "conv", "8x17x17", "224"] in [row.split()[:4] for row in rows]


@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy, lambda net: pickle.loads(pickle.dumps(net))])
def test_a_copy_is_independent_and_trains_alike(clone):
    net = make(label_names=NAMES)
    net.fit(IMAGES, LABELS)
    twin, before = clone(net), weights(net)
    assert_array_equal(twin.predict(IMAGES), net.predict(IMAGES))
    epochs = twin.fit(IMAGES, LABELS)
    assert weights(net) == before and twin.label_names == net.label_names
    assert net.fit(IMAGES, LABELS) == epochs and weights(net) == weights(twin)


def test_a_tensor_on_a_gpu_comes_through_the_host(fitted):
    if np.lib.NumpyVersion(np.__version__) < "2.1.0":
        pytest.skip("NumPy cannot ask for a copy before 2.1")

    class OnGpu:
        shape = IMAGES.shape

        def __dlpack_device__(self):
            return 2, 0

        def __dlpack__(self, *, dl_device=None, **others):
            assert dl_device == (1, 0)
            return IMAGES.__dlpack__(**others)

    for source in OnGpu(), [(OnGpu(), LABELS)]:
        assert_array_equal(fitted[0].predict(source), fitted[0].predict(IMAGES))


def test_pytorchs_own_classes(fitted, photos):
    torch = pytest.importorskip("torch", reason="PyTorch is not installed")
    vision = pytest.importorskip("torchvision", reason="torchvision is not installed")
    utils, (expected, epochs) = torch.utils.data, fitted
    tensors = utils.TensorDataset(torch.tensor(IMAGES), torch.tensor(LABELS))
    for source in tensors, utils.DataLoader(tensors, 13), utils.DataLoader(tensors, 1):
        assert make().fit(source, epochs=2, test=source) == epochs
    for tensor in torch.tensor(IMAGES).bfloat16(), torch.tensor(IMAGES).float().requires_grad_():
        assert_allclose(expected.predict(tensor), expected.predict(IMAGES), atol=1e-6)

    net, folder = make(label_names=NAMES), vision.datasets.ImageFolder
    as_tensors = utils.Subset(folder(photos, vision.transforms.PILToTensor()), range(40))
    assert (
        net.evaluate(folder(photos)) == net.evaluate(utils.DataLoader(as_tensors, 7)) == net.evaluate(photos)
    )
    with pytest.raises(ConvnetError, match="ToTensor"):
        expected.predict(folder(Path(photos), vision.transforms.ToTensor()))
