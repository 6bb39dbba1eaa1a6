"""The original's flag syntax."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cudaconvnet import ConvnetError
from cudaconvnet.options.flags import parse
from cudaconvnet.options.merging import for_new_run
from cudaconvnet.options.settings import FLAGS, Options

SEEDED = settings(derandomize=True, deadline=None, database=None, max_examples=150)
CLASSIC = [flag for flag in FLAGS.values() if flag.classic]


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("--epochs=5", {"num_epochs": 5}),
        ("--epochs 5", {"num_epochs": 5}),
        ("--epoch=5 --e 6", {"num_epochs": 6}),
        ("-f run", {"load_file": "run"}),
        ("-frun", {"load_file": "run"}),
        ("--gpu -1", {"gpu": (-1,)}),
        ("--gpu=1,0", {"gpu": (1, 0)}),
        ("--data-provider=", {"dp_type": ""}),
        ("--data-path=a=b", {"data_path": "a=b"}),
        ("--train-range=0-2 --test-range 6", {"train_batch_range": (0, 1, 2), "test_batch_range": (6,)}),
        ("--test-one=0", {"test_one": False}),
        ("--unshare-weights=a,b[1]", {"unshare_weights": ("a", "b[1]")}),
        ("--lr-steps=120:0.1,130:1e-2", {"lr_steps": ((120, 0.1), (130, 0.01))}),
        ("--set=a.b=1,2 --set c.d=3", {"overrides": ("a.b=1,2", "c.d=3")}),
        ("--profile --debug=0 --keep-best 1", {"profile": True, "debug": False, "keep_best": True}),
    ],
)
def test_syntax(words, expected):
    assert parse(words.split()) == expected


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("--test=1", "could mean"),
        ("--epcohs=1", "did you mean --epochs"),
        ("--batch-size=64", "did you mean --mini"),
        ("--batch_size=64", "did you mean --mini"),
        ("--lr=0.1", r"did you mean --set=\*.epsW"),
        ("--workers=4", "see --help"),
        ("--epochs", "needs a value"),
        ("--mini=0", "--mini must be"),
        ("--test-freq=0", "--test-freq must be"),
        ("--test-one=true", "0 or 1"),
        ("--train-range=5-1", "rising range"),
        ("--train-range=1,2", "rising range"),
        ("--lr-steps=9:0.1,5:0.01", "rising epochs"),
        ("--lr-steps=9:nan", "rising epochs"),
        ("--device=gpu", "auto, cpu, cuda"),
        ("--set=epsW=1", "LAYER.KEY=VALUE"),
    ],
)
def test_refusals(word, message):
    with pytest.raises(ConvnetError, match=message):
        parse([word])


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--epochs=5 7 --mini=3", "'7' is neither a flag"),
        ("--test-range=2 3", "'3' is neither a flag"),
        ("--keep-best true", "'true' is neither a flag"),
        ("--epochs=5 -- --mini=3", "'--mini=3' is neither a flag"),
        ("--epochs=5 \N{EN DASH}mini=3", "is neither a flag"),
        ("--data-path --test-only=1", "--data-path needs a value"),
    ],
)
def test_no_word_is_dropped(words, message):
    with pytest.raises(ConvnetError, match=message):
        parse(words.split())


def test_missing_flags_are_all_named():
    with pytest.raises(ConvnetError, match="needs --train-range, --test-range, --data-provider, --layer-def"):
        for_new_run(Options().with_given(data_path="x"))


def test_every_prefix_that_the_original_took_still_works():
    for flag in CLASSIC:
        for length in range(3, len(flag.flag) + 1):
            if sum(other.flag.startswith(flag.flag[:length]) for other in CLASSIC) == 1:
                assert list(parse([f"{flag.flag[:length]}=1"])) == [flag.name]


def test_lr_steps_begin_after_their_epoch():
    options = Options(lr_steps=((120, 0.1), (130, 0.01)))
    assert [options.rate_factor(epoch) for epoch in (1, 120, 121, 130, 131)] == [1, 1, 0.1, 0.1, 0.01]


@SEEDED
@given(st.sampled_from(list(FLAGS.values())), st.text("0123456789-,:.=e ") | st.text())
def test_a_value_is_refused_clearly_or_survives_storing(flag, text):
    try:
        values = parse([f"{flag.flag}={text}" if flag.flag != "-f" else f"-f.{text}"])
    except ConvnetError as error:
        assert str(error).startswith(f"{flag.flag} must be")
    else:
        assert Options.from_stored(values) == Options(**values)
