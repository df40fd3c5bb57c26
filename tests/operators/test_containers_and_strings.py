"""Sequences, optionals and strings."""

import numpy as np
import pytest

import propfan
from support import assert_close, check, oracle, parse_model, random_array
from support.onnx_cases import DATA
from support.operators import Dynamic, check_operator, run_operator


def strings(*items):
    return np.array(items, dtype=object)


def test_a_sequence_of_known_items_is_never_made(device):
    model = parse_model(
        """g (float[N, 6] x) => (float[N, 6] y) <int64 two = {2}, int64 last = {-1}, int64 zero = {0}> {
            parts = SplitToSequence<axis = 1>(x, two)
            end = SequenceAt(parts, last)
            rest = SequenceErase(parts)
            turned = SequenceInsert(rest, end, zero)
            y = ConcatFromSequence<axis = 1>(turned)
        }"""
    )
    engine = check(model, {"x": random_array(3, 6)}, device)
    assert "Host" not in [layer.kind for layer in engine.layers]


def test_a_sequence_whose_length_varies(device):
    model = parse_model(
        """g (float[N, 3] x, int64 at) => (float[3] item, float[3, N] y, int64 count) {
            rows = SplitToSequence<keepdims = 0>(x)
            row = SequenceAt(rows, at)
            item = Relu(row)
            fewer = SequenceErase(rows, at)
            again = SequenceInsert(fewer, item)
            y = ConcatFromSequence<axis = 1, new_axis = 1>(again)
            count = SequenceLength(fewer)
        }"""
    )
    engine = propfan.build(model, device=device)
    for rows, at in ((4, -3), (1, 0)):
        inputs = {"x": random_array(rows, 3), "at": np.array(at)}
        assert_close(engine.run(inputs), oracle(model, inputs))
    with pytest.raises(propfan.Error, match="position 2 is out of range for a sequence of 2"):
        engine.run({"x": random_array(2, 3), "at": np.array(2)})


def test_an_optional_input(device):
    model = parse_model("g (optional(float[N]) x) => (float[N] y) { value = OptionalGetElement(x)  y = Neg(value) }")
    engine = propfan.build(model, device=device)
    assert engine.run({"x": np.float32([1, 2])})["y"].tolist() == [-1, -2]
    with pytest.raises(propfan.Error, match="empty"):
        engine.run({"x": None})


def test_an_output_is_optional_only_if_the_model_says_so():
    engine = propfan.build(DATA / "node/test_loop16_seq_none/model.onnx", device="none")
    assert [port.optional for port in engine.outputs] == [False]


def test_strings_move_like_numbers(device):
    model = parse_model(
        """g (string[N, 2] x, string[2] other) => (string[2, 2] y) <int64[2] rows = {-1, 0}> {
            picked = Gather(x, rows)
            same = Equal(picked, other)
            joined = StringConcat(picked, other)
            chosen = Where(same, picked, joined)
            y = Transpose(chosen)
        }"""
    )
    inputs = {"x": strings(["a", "b" * 99], ["c", "d"], ["é", ""]), "other": strings("a", "z")}
    check(model, inputs, device, {"y": strings(["éa", "a"], ["z", "b" * 99 + "z"])})


def test_casts_between_strings_and_numbers(device):
    def cast(values, to):
        return run_operator(device, "Cast", Dynamic(values), to=to)[0].tolist()

    assert cast(strings("1e-2", "+INF", "-inf", "3"), 11) == [0.01, np.inf, -np.inf, 3]
    assert cast(strings("9007199254740993", "-2.7"), 7) == [2**53 + 1, -2]
    assert cast(np.float32([0.1, np.nan, -np.inf]), 8) == ["0.1", "NaN", "-INF"]
    with pytest.raises(propfan.Error, match="'12 monkeys'"):
        cast(strings("12 monkeys"), 1)


@pytest.mark.parametrize("attributes", [{}, {"maxsplit": 1}, {"delimiter": "--"}, {"delimiter": " ", "maxsplit": 2}])
def test_string_split(device, attributes):
    x = Dynamic(strings(" a  b c", "--x----y"), strings("one"))
    check_operator(device, "StringSplit", x, outputs=2, using="onnx", **attributes)


def test_case_changes_beyond_ascii(device):
    x = Dynamic(strings("École", "ÜBER", "Ωμέγα"))
    [words] = run_operator(device, "StringNormalizer", x, case_change_action="UPPER", stopwords=["über"])
    assert words.tolist() == ["ÉCOLE", "ΩΜΈΓΑ"]


def test_patterns_match_characters_in_linear_time(device):
    x = Dynamic(strings("é", "ab", "a" * 100_000, "a" * 100_000 + "!"))
    assert run_operator(device, "RegexFullMatch", x, pattern=".|(a|aa)+")[0].tolist() == [True, False, True, False]


@pytest.mark.parametrize(
    "pattern",
    [r"\p{Greek}+", r"\pL\d", r"(?s)a.b", "a.b", r"(?i)é\w?", r"(?P<first>a)\Q.\E.", r"[]a]+", r"a\sb", r"\x{3a9}.*"],
)
def test_patterns_have_re2s_syntax(device, pattern):
    x = Dynamic(strings("Ωμέγα", "é1", "É", "a\nb", "a\rb", "a\vb", "a.b", "]a"))
    check_operator(device, "RegexFullMatch", x, pattern=pattern)


@pytest.mark.parametrize("pattern", [r"(a)\1", "(?=a)a", "(a"])
def test_a_pattern_that_cannot_be_used_is_refused(pattern):
    with pytest.raises(propfan.Error, match="pattern"):
        run_operator("reference", "RegexFullMatch", Dynamic(strings("a")), pattern=pattern)


@pytest.mark.parametrize("mode", ["TF", "IDF", "TFIDF"])
def test_counting_n_grams(device, mode):
    pool = {"pool_strings": ["a", "b", "a", "b", "b", "c"], "ngram_counts": [0, 2], "ngram_indexes": [0, 1, 2, 3]}
    limits = {"min_gram_length": 1, "max_gram_length": 2, "max_skip_count": 1}
    x = Dynamic(strings(list("abbca"), list("cbacb")), strings(list("ab")))
    check_operator(device, "TfIdfVectorizer", x, mode=mode, weights=[0.5, 2.0, 3.0, 4.0], **pool, **limits)


def test_strings_are_not_added_up():
    operands = Dynamic(strings("a", "b")), np.array([0]), strings("c")
    with pytest.raises(propfan.Error, match="combining strings with 'add' is not supported"):
        run_operator("reference", "ScatterElements", *operands, reduction="add")
