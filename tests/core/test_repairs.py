import pytest

from gateway.core.calls import Call
from gateway.core.decoding import as_data


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ('{"text": "one\ntwo"}', "one\ntwo"),
        (r'{"text": "cut \ud83d"}', "cut \ufffd"),
        ('{"text": "cut \ud83d"}', "cut \ufffd"),
        (r'{"text": "\ude00 \\ud83d \ud83d\ude00 北京"}', "\ufffd \\ud83d 😀 北京"),
    ],
)
def test_a_models_arguments_and_a_servers_reply_are_repaired_alike(written, meant):
    assert Call.read("c1", "note", written).arguments == {"text": meant}
    assert as_data(written) == {"text": meant}


def test_nan_is_text_in_a_servers_reply_and_no_argument_of_a_model():
    assert as_data('{"mean": NaN}') == {"mean": "NaN"}
    assert Call.read("c1", "note", '{"mean": NaN}').arguments is None


@pytest.mark.parametrize("text", ["Not found", '{"a": 1', "[" * 100_000], ids=["words", "cut short", "deep"])
def test_what_is_not_json_stays_text(text):
    assert as_data(text) is text
