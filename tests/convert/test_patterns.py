import itertools
import random

import pytest
from torch import nn

import narrowlab as nl
from narrowlab.convert import patterns


def test_the_index_finds_what_trying_every_pattern_finds():
    draw = random.Random(0)
    plain, wild = ["a", "b", "ab", "1", "12"], ["*", "a*", "?", "[ab]", "[a.b.1]", "[!a]", "[", ""]

    def dotted(parts):
        return ".".join(draw.choices(parts, k=draw.randint(1, 4)))

    for _ in range(100):
        listed = [dotted(2 * plain + wild) for _ in range(12)]
        index, names = patterns.PatternIndex(listed), ["", *(dotted(plain) for _ in range(8))]
        for aliases in itertools.pairwise(names):
            assert index.best(list(aliases)) == patterns.best_match(listed, list(aliases))
        idle = {one for one in listed if patterns.best_match([one], names) is None}
        assert set(index.idle(names)) == idle


@pytest.mark.parametrize("form", ["{}.up", "{}.*", "*.{}.u?"])
def test_a_mapping_is_not_tried_whole_on_every_layer(form, monkeypatch):
    blocks = (nn.ModuleDict({"up": nn.Linear(64, 64, device="meta")}) for _ in range(200))
    model, tries, matches = nn.ModuleDict({"h": nn.ModuleList(blocks)}), [], patterns.matches
    monkeypatch.setattr(patterns, "matches", lambda *pair: tries.append(pair) or matches(*pair))
    mapping = {form.format(at): ["w8a16", "w4a16"][at % 2] for at in range(200)}
    assert list(nl.plan(model, mapping).format) == list(mapping.values())
    assert len(tries) < 10 * 200


def test_many_patterns_that_match_nothing_give_a_few_warnings():
    mapping = {"0": "w8a16"} | {f"absent{at}": "w8a16" for at in range(100)}
    with pytest.warns(UserWarning) as caught:
        nl.plan(nn.Sequential(nn.Linear(64, 64)), mapping)
    assert len(caught) == 6 and "and 92 more" in str(caught[-1].message)
