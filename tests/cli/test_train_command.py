"""The training command as a user sees it: console lines, files and flags."""

import json
import re
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from cudaconvnet.cli.profile_table import format_profile
from cudaconvnet.engine import native
from cudaconvnet.options.settings import FLAGS
from cudaconvnet.runs import checkpoint
from projects import CASES, assert_same_run, attempt, bits, names, run

COSTS = r"logprob:  \d+\.\d{6}, \d\.\d{6}"
SIZE = r"\d\.\d{6}e[+-]\d\d"


def test_console_lines_are_the_originals(anywhere):
    result = anywhere.train("--epochs=1", "--test-freq=2")
    layers = "".join(
        rf"Layer '{name}' weights\[0\]: {SIZE} \[{SIZE}\] \nLayer '{name}' biases: {SIZE} \[{SIZE}\] \n"
        for name in ("conv", "hidden", "scores")
    )
    seconds = r"\(\d+\.\d{3} sec\)\n"
    block = (
        rf"\n={{22}}Test output={{22}}\n{COSTS} \n-{{55}} \n{layers}-{{55}}\n"
        rf"Saved checkpoint to {re.escape(str(result.folder))}\n={{55}} {seconds}"
    )
    head, _, body = result.out.rpartition("\n" + "=" * 25 + "\n")
    assert re.fullmatch(
        rf"1\.1\.\.\. {COSTS} {seconds}1\.2\.\.\. {COSTS} {block}1\.3\.\.\. {COSTS} {block}", body
    )
    assert "Initialized convolutional layer 'conv', producing 17x17 8-channel output\n" in head
    assert re.fullmatch(r"ConvNet__\d{4}-\d\d-\d\d_\d\d\.\d\d\.\d\d", result.folder.name)
    assert result.err == ""


def test_the_net_learns_and_the_run_ends_with_a_test_and_a_checkpoint(anywhere):
    result = anywhere.train("--epochs=25", "--train-range=1-5")
    saved = result.saved
    assert names(result.folder) == ["20.5", "25.5"]
    assert saved.position == (25, 5, 25 * 5 * 4)
    assert [(test.epoch, test.batch) for test in saved.test_history] == [(10, 5), (20, 5), (25, 5)]
    assert saved.test_history[-1].costs["logprob"][1] < 0.6  # guessing gives 0.9


def test_a_seed_gives_the_same_bits_and_a_drawn_one_is_shown(anywhere, monkeypatch):
    monkeypatch.delenv("CONVNET_RANDOM_SEED")
    anywhere.flags.remove("--seed=7")
    first = anywhere.train()
    seed = re.search(r"^Random seed *: (\d+)$", first.out, re.MULTILINE)[1]
    assert_same_run(anywhere.train(f"--seed={seed}").saved, first.saved)
    assert bits(anywhere.train().saved) != bits(first.saved)


def test_the_forks_seed_variable_is_the_default_seed(project, monkeypatch):
    monkeypatch.setenv("CONVNET_RANDOM_SEED", "41abc")
    assert project.train().saved.options.seed == 7
    project.flags.remove("--seed=7")
    assert project.train().saved.options.seed == 41


def test_testing_and_saving_do_not_disturb_training(anywhere):
    assert_same_run(anywhere.train("--test-freq=1").saved, anywhere.train("--test-freq=99").saved)


def test_lr_steps_equal_a_resume_with_smaller_rates(anywhere):
    first = anywhere.train("--epochs=1")
    halved = ["--set=*.epsB=0.001", "--set=*.epsW=0.002", "--set=conv.epsW=0.00001"]
    staged = run("-f", first.folder, "--epochs=2", *halved).saved
    assert_same_run(anywhere.train("--lr-steps=1:0.5,2:0.1").saved, staged)
    assert bits(staged) != bits(anywhere.train().saved)


def test_a_run_in_fp16_on_the_gpu_resumes_with_its_loss_scale(project, gpu):
    if gpu.capability < 75:
        pytest.skip(f"{gpu.name} has no tensor cores for fp16")
    flags = (
        "--device=cuda",
        "--as-gpu=t4",
        "--set=logprob.coeff=4096",
        "--set=*.epsW=1e-8",
        "--set=*.epsB=1e-8",
    )
    first, whole = project.train(*flags, "--epochs=1"), project.train(*flags, "--epochs=2").saved
    assert first.saved.options.precision == "fp16" and first.saved.loss_scale <= 16
    resumed = run("-f", first.folder, "--epochs=2", "--as-gpu=t4").saved
    assert_same_run(resumed, whole)
    assert resumed.loss_scale == whole.loss_scale


def test_tests_take_one_batch_in_turn_or_the_whole_range(anywhere):
    frozen = ["--lr-steps=0:0", "--test-range=5-6", "--test-freq=2"]
    fifth, sixth, again = anywhere.train(*frozen, "--test-one=1").saved.test_history
    whole = anywhere.train(*frozen, "--test-one=0").saved.test_history[0]
    assert fifth.costs == again.costs != sixth.costs
    assert (fifth.cases, whole.cases) == (CASES, 2 * CASES)
    assert whole.costs["logprob"] == pytest.approx(
        np.mean([fifth.costs["logprob"], sixth.costs["logprob"]], 0)
    )


def test_test_only_prints_sums_and_saves_nothing(anywhere):
    trained = anywhere.train()
    before = {path: path.read_bytes() for path in trained.folder.iterdir()}
    out = run("-f", trained.folder, "--test-only=1").out
    sums = re.search(rf"^batch 6: \({{'logprob': \[(.*), (.*)\]}}, {CASES}\)\n\n=+Test", out, re.MULTILINE)
    assert (
        tuple(float(each) / CASES for each in sums.groups())
        == trained.saved.test_history[-1].costs["logprob"]
    )
    assert {path: path.read_bytes() for path in trained.folder.iterdir()} == before
    for flag, batches in [("--test-one=1", ["4"]), ("--test-one=0", ["4", "5", "6"])]:
        out = run("-f", trained.folder, "--test-only=1", "--test-range=4-6", flag).out
        assert re.findall(r"^batch (\d)", out, re.MULTILINE) == batches


def test_a_multiview_test_changes_only_the_tests(anywhere):
    plain = anywhere.train("--data-provider=cifar-cropped").saved
    viewed = anywhere.train(
        "--data-provider=cifar-cropped", "--multiview-test=1", "--logreg-name=logprob"
    ).saved
    assert_same_run(viewed, plain)
    assert viewed.test_history[-1].cases == CASES
    assert viewed.test_history[-1].costs != plain.test_history[-1].costs


@pytest.mark.parametrize("cap", [0, 1])
def test_data_beyond_the_memory_cap_streams_to_the_same_bits(anywhere, cap):
    assert_same_run(anywhere.train(f"--data-memory={cap}").saved, anywhere.train().saved)


def test_max_filesize_is_the_budget_of_the_folder(project):
    result = project.train("--test-freq=1", "--max-filesize=1", "--epochs=6", "--set=hidden.outputs=100")
    sizes = [path.stat().st_size for _, path in checkpoint.numbered_files(result.folder)]
    assert sum(sizes) <= 1 << 20 < sum(sizes) + sizes[0]
    every = [f"{epoch}.{batch}" for epoch in range(1, 7) for batch in (1, 2, 3)]
    assert names(result.folder) == every[-len(sizes) :]


def test_zip_save(project):
    zipped = project.train("--zip-save=1", "--test-freq=2").saved
    assert zipped.path.read_bytes().startswith(b"PK")
    assert names(zipped.path.parent) == ["2.1", "2.3"]
    assert_same_run(zipped, project.train().saved)


def test_paths_with_blanks_other_scripts_and_a_trailing_separator(project):
    data = project.own_data().rename(project.folder / "数据 set")
    result = project.train(
        f"--data-path={data}/", f"--save-path={project.folder / '保存 [1]'}/", "--epochs=1"
    )
    assert run("-f", f"{result.folder}/", "--epochs=2").saved.path == result.folder / "2.3"


def test_the_gradient_check_needs_no_paths(project, device):
    flags = [f"--layer-def={project.layers}", f"--layer-params={project.params}", f"--device={device}"]
    small = ["--set=conv.filters=2", "--set=pool.channels=2", "--set=conv.initW=0.5", "--mini=4", "--seed=1"]
    result = run(*flags, *small, "--data-provider=dummy-cn-192", "--check-grads=1")
    assert result.out.endswith("ALL 6 TESTS PASSED\n")


def test_profile_names_every_layer_and_saves_nothing(anywhere):
    table = anywhere.train("--profile").out.partition("Kernel ")[2]
    assert all(
        word in table for word in ("TFLOP/s", "Occupancy", "conv", "pool", "hidden", "Step of 16 cases")
    )
    assert not anywhere.saves.exists()


def test_profile_rates_and_stages():
    figures = {"flops": 6e9, "bytes": 9e6, "registers": 200, "occupancy": 0.25}
    stages = [("conv forward", 20), ("pool forward", 10)]
    chain = SimpleNamespace(name="chain", layers=["conv", "pool"], microseconds=30, stages=stages, **figures)
    update = SimpleNamespace(name="update", layers=["conv"], microseconds=10, stages=[], **figures)
    assert [" ".join(line.split()) for line in format_profile([chain, update], 128).splitlines()[1:]] == [
        "chain 30.0 75% 200.000 300.0 200 25% conv, pool",
        "conv forward 20.0 50%",
        "pool forward 10.0 25%",
        "update 10.0 25% 600.000 900.0 200 25% conv",
        "Step of 128 cases 40.0 100% 300.000 450.0",
    ]


def test_debug_gives_the_same_bits(anywhere):
    assert_same_run(anywhere.train("--debug").saved, anywhere.train().saved)


def test_metrics_are_json_lines_and_follow_a_resume_back(project):
    result = project.train("--test-freq=3", "--max-filesize=9")
    (result.folder / "2.3").unlink()  # as if the run had been killed before that save
    saved = run("-f", result.folder, "--epochs=3").saved
    lines = [json.loads(line) for line in (result.folder / "metrics.jsonl").read_text().splitlines()]
    for kind, history in [("train", saved.train_history), ("test", saved.test_history)]:
        logged = [(x["epoch"], x["batch"], tuple(x["costs"]["logprob"])) for x in lines if x["kind"] == kind]
        assert logged == [(record.epoch, record.batch, record.costs["logprob"]) for record in history]


def test_tensorboard_events(project):
    events = pytest.importorskip("tensorboardX.proto.event_pb2")
    result = project.train("--tensorboard")
    content, scalars = next((result.folder / "tensorboard").iterdir()).read_bytes(), {}
    while content:  # a record is its length, a checksum, the event and another checksum
        length = int.from_bytes(content[:8], "little")
        event = events.Event.FromString(content[12 : 12 + length])
        scalars |= {(value.tag, event.step): value.simple_value for value in event.summary.value}
        content = content[16 + length :]
    assert len(scalars) == 2 * (6 + 1)
    assert scalars["logprob/test_error", 24] == pytest.approx(
        result.saved.test_history[-1].costs["logprob"][1]
    )


def test_tensorboard_names_its_extra(project, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboardX", None)
    project.attempt("--tensorboard").failed_with("cudaconvnet[tensorboard]")


def test_training_imports_no_library_that_it_does_not_use(project):
    script = "import sys; from cudaconvnet.cli.main import main; main(sys.argv[1:]); print(*sys.modules)"
    done = subprocess.run(
        [sys.executable, "-c", script, *project.flags], capture_output=True, text=True, check=True
    )
    modules = set(done.stdout.splitlines()[-1].split())
    assert "cudaconvnet.training.loop" in modules
    assert not modules & {"PIL", "matplotlib", "tqdm", "onnx", "tensorboardX", "urllib.request"}


def test_the_gpu_can_open_while_numpy_is_imported():
    script = "import sys, cudaconvnet.cli.train as train; train.native.load(); print(*sys.modules)"
    assert "numpy" not in subprocess.check_output([sys.executable, "-c", script], text=True).split()


def test_version_and_the_word_help():
    assert run("--version").out.startswith("cudaconvnet ")
    assert run("help").out == run("--help").out != run("help", "sweep").out == run("sweep", "--help").out


def test_help_lists_every_flag():
    out = run("--help").out
    assert all(f"  {flag.flag}" in out for flag in FLAGS.values())
    assert attempt().status == 1
    assert out.index("Examples:") < out.index("Commands") < out.index("\nData:") < out.index("\nDevice:")
    assert re.findall(r"(?m)^  (--\S+)=", out.partition("Other flags:")[2]) == [
        "--num-gpus",
        "--conserve-mem",
    ]


def test_help_keeps_descriptions_in_one_column_and_apart_from_long_flags():
    lines = run("--help").out.splitlines()
    for flag in FLAGS.values():
        assert any(line[30:].startswith(f"  {flag.help}") for line in lines), flag.flag


@pytest.mark.parametrize(
    ("flag", "phrase"),
    [
        ("--layer-def=nowhere.cfg", "nowhere.cfg"),
        ("--layer-params=nowhere.cfg", "nowhere.cfg"),
        ("--layer-params=", "--layer-params is empty"),
        ("--data-path=nowhere", "nowhere does not exist"),
        ("--train-range=1-7", "data_batch_7"),
        ("--test-range=9", "data_batch_9"),
        ("--data-provider=cifra", "did you mean 'cifar'"),
        ("--set=conv.epsW=fast", "epsW"),
        ("--set=conv.type=convolution", "convolution"),
        ("--set=cnov.epsW=1", "no layer 'cnov'"),
        ("--set=conv.epsX=1", "epsX"),
        ("--set=scores.outputs=9", "10"),
        ("--logreg-name=probs", "must name a cost.logreg"),
        ("--multiview-test=1", "cifar-cropped"),
        ("--unshare-weights=nothing", "nothing"),
        ("--init-from=nowhere", "nowhere"),
        ("-fnowhere", "nowhere"),
        ("--epochs=two", "--epochs must be"),
        ("--max-test-err=1", "no flag --max-test-err"),
    ],
)
def test_bad_input_gets_one_message_and_leaves_no_folder(project, flag, phrase):
    project.attempt(flag).failed_with(phrase)
    assert not project.saves.exists()


def test_a_rate_beyond_float32_is_refused_and_costs_no_training(project):
    result = project.attempt("--lr-steps=1:1e300").failed_with("1e+300 times the learning rate")
    assert result.saved.position[:2] == (1, 3)


@pytest.mark.parametrize("flag", ["--gpu=0,1", "--num-gpus=2"])
def test_asking_for_several_gpus_draws_a_warning(project, flag):
    assert "a run uses one GPU" in project.train(flag).err


def test_without_a_gpu_auto_says_why_and_cuda_refuses(project):
    if native.choose_device("auto").gpu >= 0:
        pytest.skip("this machine has a GPU")
    assert "Running on CPU, because " in project.train("--device=auto").out
    project.attempt("--device=cuda").failed_with("cannot use a GPU", "--device=cpu")
