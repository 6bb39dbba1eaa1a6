"""Drivers, subclasses, providers and init functions, as users of the original write them."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scripting import attempt, build, make_grey, run, train

from cudaconvnet import ConvnetError, Network
from cudaconvnet.runs import checkpoint
from cudaconvnet.support import pickles
from projects import CASES, NET, assert_same_run, names

ROOT = Path(__file__).parents[2]


def lines_of_training(result):
    """From the first batch on, without times and folders."""
    return re.sub(r"\([0-9.]+ sec\)|ConvNet__\S+", "", result.out[result.out.index("\n1.1...") :])


def test_a_driver_needs_no_parameter_file(project):
    flags = [flag for flag in project.flags if not flag.startswith("--layer-")]
    flags += ["--layer-def=resnet20", "--set=layer?.repeat=1", "--train-range=1", "--epochs=1"]
    flags += ["--set=data.shuffle=0"]  # with it, only the command drops a short last minibatch
    assert_same_run(run("run", "driver.py", *flags).saved, run(*flags).saved)


@pytest.mark.parametrize(
    "flags",
    [
        ["--test-freq=2"],
        ["--set=*.schedW=cosine[warmup=0.2]", "--set=scores.optW=adamw", "--set=*.average=0.5"],
        ["--data-provider=cifar-cropped", "--multiview-test=1", "--logreg-name=logprob", "--test-range=5-6"],
        ["--lr-steps=1:0.1", "--set=hidden.outputs=12", "--keep-best", "--test-range=5-6", "--test-freq=3"],
    ],
)
def test_a_driver_does_what_the_command_does(on_each_device, flags):
    expected = on_each_device.train(*flags)
    result = run("run", "driver.py", *on_each_device.flags, *flags)
    assert_same_run(result.saved, expected.saved)
    assert result.saved.test_history[:] == expected.saved.test_history[:]
    assert lines_of_training(result) == lines_of_training(expected)
    assert_array_equal(result.saved.data.inputs[0].mean, expected.saved.data.inputs[0].mean)
    assert sorted(os.listdir(result.folder)) == sorted(os.listdir(expected.folder))


def test_a_driver_and_the_command_resume_each_others_runs(project):
    folder = project.train("--epochs=1").folder
    assert run("run", "driver.py", "-f", folder, "--epoch=2").folder == folder
    run("-f", folder, "--epochs=3")
    assert names(folder) == ["2.3", "3.3"] and [path.name for path in folder.glob("best*")] == ["best"]
    assert_same_run(checkpoint.load(folder), project.train("--epochs=3").saved)
    assert "Nothing to train" in run("run", "driver.py", "-f", folder).out


def test_a_driver_tests_and_checks_gradients(project):
    flags = ["-f", project.train().folder, "--test-only=1", "--test-one=0", "--test-range=5-6"]
    outputs = [run(*command, *flags).out for command in (["run", "driver.py"], [])]
    assert len({out[out.index("batch 5: ") :] for out in outputs}) == 1
    pair = [f"--layer-def={project.layers}", f"--layer-params={project.params}", "--device=cpu", "--mini=4"]
    checked = run(
        "run", "driver.py", *pair, "--check-grads=1", "--data-provider=dummy-cn-48", "--set=conv.initW=1"
    )
    assert "ALL 6 TESTS PASSED" in checked.out


def test_a_driver_opens_and_resumes_a_checkpoint_of_the_original(project, samples):
    flags = ["-f", samples / "checkpoint-2014" / "150.5", f"--data-path={project.data}", "--device=cpu"]
    flags += [f"--save-path={project.saves}", "--epochs=151", "--seed=1", "--train-range=5"]
    result, expected = run("run", "driver.py", *flags), run(*flags)
    assert result.folder.parent == project.saves and "mean was computed" in result.err
    assert_same_run(result.saved, expected.saved)
    assert result.saved.options.extra == expected.saved.options.extra != {}
    assert result.saved.extra.keys() == expected.saved.extra.keys()


@pytest.mark.parametrize("module", ["convnet", "shownet"])
def test_a_script_that_imports_a_launcher_is_told_how_to_run(module):
    result = subprocess.run(
        [sys.executable, "-c", f"import {module}"], capture_output=True, text=True, cwd=ROOT
    )
    assert result.returncode == 1 and "`convnet run SCRIPT`" in result.stderr.splitlines()[-1]


def test_a_script_may_lie_beside_the_launchers_and_a_data_folder(project):
    shutil.copy(ROOT / "convnet.py", project.folder)
    Path("data").mkdir()
    assert "Saved checkpoint" in run("run", "driver.py", *project.flags).out


def test_a_subclass_with_its_own_options_state_and_provider(on_each_device):
    flags = [*make_grey(on_each_device).flags, "--data-provider=grey", "--test-freq=2", "--epochs=9"]
    result = run("run", "subclass.py", *flags, "--max-t=2")
    saved = result.saved
    assert saved.extra["calls"] == [
        *[("start", 1, 1, True), ("start", 1, 2, True), ("start", 1, 6, False), ("save", 2)],
        *[("start", 1, 3, True), ("start", 2, 1, True), ("start", 2, 6, False), ("save", 4)],
    ]
    assert saved.position == (2, 1, 16) and saved.options.extra == {
        "max_tests": 2,
        "first_bias": 3.5,
        "seed": 7,
    }
    assert_allclose(saved.state["scores/biases"], 3.5, atol=0.1)
    assert f"error {saved.test_history[-1].costs['logprob'][1]} seed 7" in result.out
    assert f"finished in {result.folder}" in result.out

    sys.modules["data"].dp_types.pop("grey")
    resumed = run("run", "subclass.py", "-f", result.folder, "--epochs=9", "--max-tests=3").saved
    assert resumed.extra["calls"][8:10] == [("start", 2, 2, True), ("start", 2, 3, True)]
    assert resumed.position == (2, 3, 24) and resumed.options.extra["seed"] == 7


def test_a_model_with_its_own_loop_learns_and_resumes_the_same(on_each_device):
    run("run", "own_loop.py", *on_each_device.flags, "--epochs=1")
    (folder,) = on_each_device.saves.glob("Plain_m_16_2*")
    __import__("data").dp_types.pop("cifar")
    run("run", "own_loop.py", "-f", folder, "--epochs=2")
    saved, expected = checkpoint.load(folder), on_each_device.train().saved
    assert saved.options.precision == "fp32"
    assert names(folder) == ["1.3", "2.3"] and saved.position == expected.position
    assert [record.batch for record in saved.train_history] == [1, 2, 3] * 2
    for key, values in expected.state.items():
        assert_allclose(saved.state[key], values, rtol=1e-4, atol=1e-7)


def test_a_provider_named_as_a_class_serves_the_command_and_scripts_alike(project):
    flags = [*make_grey(project).flags, "--data-provider=myprovider:GreyProvider"]
    expected, folder = run(*flags), run(*flags, "--epochs=1").folder
    assert_same_run(run("run", "driver.py", *flags).saved, expected.saved)
    for command in [], ["run", "driver.py"]:
        attempt(*command, "-f", folder, "--epochs=2").failed_with("may not import code")
    assert_same_run(run("-f", folder, "--epochs=2", flags[-1]).saved, expected.saved)


def test_init_functions_read_a_checkpoint(project):
    donor = project.train()
    shutil.copytree(donor.folder, "donor")
    functions = ["--set=hidden.initWFunc=myinit.makew(donor)", "--set=hidden.initBFunc=myinit.makeb(donor)"]
    saved = project.train(*functions, "--set=hidden.epsW=0", "--set=hidden.epsB=0", "--seed=8").saved
    for key in "hidden/weights/0", "hidden/biases":
        assert_array_equal(saved.state[key], donor.saved.state[key])


def test_the_extension_module_writes_features_between_training_passes(on_each_device):
    import convnet

    seen = []

    class Watcher(convnet.ConvNet):
        def print_test_status(self):
            _, _, data = self.get_next_batch(train=False)
            seen.append(np.zeros((CASES, 10), np.single))
            self.libmodel.startFeatureWriter([*data, seen[-1]], self.get_layer_idx("probs", "softmax"))
            costs, cases = self.finish_batch()
            assert costs["logprob"][0] / cases == pytest.approx(self.test_outputs[-1][0]["logprob"][0], 1e-5)

    flags = ["--data-provider=cifar-cropped", "--test-freq=2"]
    folder = train(build(*on_each_device.flags, *flags, kind=Watcher))
    assert_same_run(checkpoint.load(folder), on_each_device.train(*flags).saved)
    pixels = convnet.unpickle(on_each_device.data / "data_batch_6")["data"].T
    assert_allclose(seen[2], Network.load(folder, device="cpu").predict(pixels), atol=1e-5)


def test_what_a_script_does_to_a_built_in_providers_data_takes_effect(project):
    model = build(*project.flags, "--epochs=5")
    for provider in model.train_data_provider, model.test_data_provider:
        for batch in provider.data_dic:
            batch["labels"][:] = 3
    model.save_file = "all-threes"
    assert train(model) == project.saves / "all-threes"
    assert model.test_outputs[-1][0]["logprob"][1] == 0


def test_sync_fills_the_arrays_that_a_script_holds_and_models_are_independent(project):
    one, other = build(*project.flags), build(*project.flags, "--set=hidden.outputs=5")
    held = one.layers_dic["hidden"]["weights"][0]
    before = held.copy()
    folders = train(one), train(other)
    assert folders[0] != folders[1] and not np.array_equal(held, before)
    assert_array_equal(held, checkpoint.load(folders[0]).state["hidden/weights/0"])
    held[:] = 0
    one.save_state()
    assert names(folders[0]) == ["2.3"] and not checkpoint.load(folders[0]).state["hidden/weights/0"].any()
    assert checkpoint.load(folders[1]).state["hidden/biases"].shape == (1, 5)


def test_the_hooks_and_drivers_of_both_originals_are_called(project, capsys):
    import convnet

    calls = []

    class Counting(convnet.TrainingDriver):
        def on_start_batch(self, batch_data, train):
            calls.append(batch_data[2][0].shape)
            convnet.TrainingDriver.on_start_batch(self, batch_data, train)

        def on_finish_batch(self):
            calls.append("finished")

    class Fork(convnet.ConvNet):
        def set_driver(self):
            self.driver = Counting(self)

        def print_model_state(self):
            calls.append(self.loaded_from_checkpoint)
            self.print_data_providers()

        def print_elapsed_time(self, seconds):
            calls.append("timed")
            self.sync_with_host()
            self.save_state().join()

    folder = train(build(*project.flags, "--epochs=1", "--train-range=1", kind=Fork))
    assert calls == [False, *[(3072, CASES), "finished"] * 2, "timed"]
    assert "    cifar-cropped: " in capsys.readouterr().out
    assert build("-f", folder, kind=Fork).loaded_from_checkpoint is True


def test_the_final_test_covers_the_whole_range_unless_this_command_says_otherwise(project):
    flags = [*project.flags, "--test-range=4-6", "--test-freq=4"]
    result = run("run", "driver.py", *flags)
    assert [test.cases for test in result.saved.test_history] == [CASES, 3 * CASES]
    assert result.saved.test_history[:] == run(*flags).saved.test_history[:] and result.saved.options.test_one
    one = run("run", "driver.py", *flags, "--test-one=1")
    assert [test.cases for test in one.saved.test_history] == [CASES, CASES]
    for given, batches in ([], 3), (["--test-one=1"], 1):
        assert (
            run("run", "driver.py", "-f", one.folder, "--test-only=1", *given).out.count("\nbatch ")
            == batches
        )
    run("run", "own_loop.py", *flags)
    assert checkpoint.load(next(project.saves.glob("Plain_*"))).test_history[-1].cases == 3 * CASES


def test_a_forks_own_test_loop_sees_the_whole_range_at_the_end(project):
    import convnet

    class Fork(convnet.ConvNet):
        def get_test_error(self):
            outputs, last = [], None
            while not outputs or not (self.test_one or last == self.test_batch_range[-1]):
                _, last, _ = batch = self.get_next_batch(train=False)
                self.start_batch(batch, train=False)
                outputs.append(self.finish_batch())
            return self.aggregate_test_outputs(outputs)

    folder = train(build(*project.flags, "--test-range=4-6", "--test-freq=4", kind=Fork))
    assert [test.cases for test in checkpoint.load(folder).test_history] == [CASES, 3 * CASES]


def test_a_script_that_sees_the_matrices_normalises_them_as_the_command_does(project):
    import convnet

    class Seeing(convnet.ConvNet):
        def parse_batch_data(self, batch_data, train=True):
            return batch_data

    shutil.copytree(NET.with_name("modern"), project.folder, dirs_exist_ok=True)
    saved, expected = checkpoint.load(train(build(*project.flags, kind=Seeing))), project.train().saved
    for history in "train_history", "test_history":
        assert_allclose(
            *([r.costs["logprob"] for r in getattr(each, history)] for each in (saved, expected)), 1e-4
        )


def test_a_frozen_norm_stays_frozen_in_a_script(project):
    shutil.copytree(NET.with_name("modern"), project.folder, dirs_exist_ok=True)
    donor = project.train()
    flags = [*project.flags, f"--init-from={donor.folder}", "--set=norm1.epsW=0", "--set=norm1.epsB=0"]
    folder = run("run", "driver.py", *flags, "--epochs=1").folder
    saved = run("run", "driver.py", "-f", folder, "--epochs=2").saved
    assert saved.net["norm1"].frozen
    for key in saved.net.arrays_of("norm1").values():
        assert_array_equal(saved.state[key], donor.saved.state[key])


@pytest.mark.parametrize("script", ["driver.py", "own_loop.py"])
def test_a_scripts_schedule_needs_a_length(project, script):
    flags = [flag for flag in project.flags if not flag.startswith("--epochs")]
    attempt("run", script, *flags, "--set=*.schedW=cosine").failed_with("give its length with --epochs")


def test_a_script_refuses_to_resume_as_another_run(project):
    folder = project.train("--epochs=1").folder
    resume = ["run", "driver.py", "-f", folder, "--epochs=2"]
    Path("wider.cfg").write_text(project.layers.read_text().replace("outputs=16", "outputs=17"))
    attempt(*resume, "--layer-def=wider.cfg").failed_with("wider.cfg", "hidden")
    attempt(*resume, "--crop-border=2").failed_with("--crop-border cannot change")
    attempt(*resume, "stray", "--mini=4").failed_with("stray")
    assert names(folder) == ["1.3"]
    assert run(*resume, f"--layer-def={shutil.copy(project.layers, 'same.cfg')}").saved.position.epoch == 2


@pytest.mark.parametrize("script", ["driver.py", "own_loop.py"])
def test_a_script_does_not_train_on_past_an_edited_definition(project, script):
    folder = project.train("--epochs=1").folder
    project.layers.write_text(project.layers.read_text().replace("outputs=16", "outputs=17"))
    attempt("run", script, "-f", folder, "--epochs=2").failed_with("hidden", "rename it")
    assert names(folder) == ["1.3"]


def test_classes_in_another_order_are_matched_or_refused(project):
    data = project.own_data()
    folder = project.train().folder
    grey = make_grey(project).train(provider := "--data-provider=myprovider:GreyProvider").folder
    test = ["run", "driver.py", "--test-only=1", "-f"]
    expected = run(*test, folder).out
    meta, batch = (pickles.load(data / name) for name in ("batches.meta", "data_batch_6"))
    (data / "batches.meta").write_bytes(pickles.dumps(meta | {"label_names": meta["label_names"][::-1]}))
    (data / "data_batch_6").write_bytes(pickles.dumps(batch | {"labels": [9 - i for i in batch["labels"]]}))
    assert run(*test, folder).out == expected
    attempt(*test, grey, provider).failed_with("in another order")


def test_surgery_acts_once(project):
    folder = project.train("--epochs=1").folder
    run("run", "driver.py", "-f", folder, "--epochs=2", "--conv-to-local=conv")
    result = run("run", "driver.py", "-f", folder, "--epochs=3")
    assert result.saved.net["conv"].type == "local" and result.err == ""


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--nonsense=1", "no flag --nonsense"),
        ("--test=1", "could mean"),
        ("--mini=0", "--mini must be"),
        ("--train-range=3-1", "--train-range: expected"),
        ("--train-range=7", "data_batch_7"),
        ("--data-provider=cifra", "did you mean 'cifar'"),
        ("--data-provider=labeled", "expected a list of matrices, found a dict"),
        ("--layer-params=nowhere.cfg", "nowhere.cfg"),
        ("--logreg-name=probs", "must name a cost.logreg"),
        ("-fnowhere", "nowhere"),
        ("--set=conv.epsW=1e30", "training diverged in batch 1.1: layer"),
    ],
)
def test_bad_input_to_a_script_gets_one_message(project, flag, message):
    attempt("run", "driver.py", *project.flags, flag).failed_with(message)
    assert not list(project.saves.glob("*/[0-9]*"))


def test_what_is_missing_or_broken_in_a_script_is_named(project):
    attempt("run", "own_loop.py", *project.flags, "--set=conv.epsW=1e30").failed_with("nan or inf")
    attempt("run", "driver.py").failed_with("needs --data-path, --save-path")
    attempt("run", "absent.py").failed_with("absent.py")
    assert "--layer-def=" in run("run", "driver.py", "--help").out
    Path("broken.py").write_text("\nopen('nowhere')\n")
    result = attempt("run", "broken.py")
    assert result.status == 1 and result.err.splitlines()[1].endswith('broken.py", line 2, in <module>')


def test_a_failing_hook_costs_no_work(project):
    import convnet

    class Failing(convnet.ConvNet):
        def print_train_results(self):
            if self.epoch == 2:
                raise KeyError("mine")

    model = build(*project.flags, kind=Failing)
    with pytest.raises(KeyError, match="mine"), pytest.warns(match="its work is saved"):
        model.start()
    resumed = run("-f", Path(model.save_path, model.save_file)).saved
    assert_same_run(resumed, project.train().saved)


FAULTS = {
    "size": ("data[0] = data[0][1:]", "matrix 0: expected shape (256, cases), found (255, 50)"),
    "orientation": ("data[0] = data[0].T.copy()", "transpose it"),
    "nan": ("data[0][3, 4] = n.nan", "found nan at case 4, feature 3"),
    "labels from 1": ("data[1] = data[1] + 1", "matrix 1: expected class numbers from 0 to 9, found 1 to 10"),
    "counts": ("data[1] = data[1][:, 1:]", "found [50, 49]"),
    "too few": ("del data[1]", "expected 2 matrices, found 1"),
}


def write_faulty(statement):
    Path("faulty.py").write_text(
        "from myprovider import *\n"
        "class Faulty(GreyProvider):\n"
        "    def get_next_batch(self):\n"
        "        epoch, batchnum, data = GreyProvider.get_next_batch(self)\n"
        "        if batchnum == 3:\n"
        f"            {statement}\n"
        "        return epoch, batchnum, data\n"
    )
    return "--data-provider=faulty:Faulty"


@pytest.mark.parametrize("command", [[], ["run", "driver.py"]], ids=["command", "script"])
@pytest.mark.parametrize(("statement", "message"), FAULTS.values(), ids=FAULTS)
def test_a_providers_bad_batch_is_named_and_the_work_before_it_saved(project, command, statement, message):
    result = attempt(*command, *make_grey(project).flags, write_faulty(statement))
    assert result.failed_with(message, "batch 3").saved.position[:2] == (1, 2)


def test_a_providers_exception_is_named_with_its_line(project):
    attempt(*make_grey(project).flags, write_faulty("1 / 0")).failed_with(
        "faulty.py, line 6", "ZeroDivisionError"
    )


@pytest.mark.parametrize(
    "statement", ["data[0] = data[0].astype('f8')", "data[0] = data[0].T", "data[1] = data[1][0].astype(int)"]
)
def test_a_provider_may_give_any_type_and_order(project, statement):
    expected = make_grey(project).train("--data-provider=myprovider:GreyProvider")
    assert_same_run(project.train(write_faulty(statement)).saved, expected.saved)


def test_the_extension_module_refuses_misuse(project):
    model = build(*project.flags)
    _, _, data = model.get_next_batch()
    with pytest.raises(ConvnetError, match="no batch has been started"):
        model.finish_batch()
    with pytest.raises(ConvnetError, match=r"\(50, 10\), found \(10, 50\)"):
        model.libmodel.startFeatureWriter([*data, np.zeros((10, 50))], model.get_layer_idx("probs"))
    with pytest.raises(ConvnetError, match="call initModel first"):
        __import__("_convnet").startBatch(data)
