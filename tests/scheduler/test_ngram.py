from jaxllm.spec_decode.ngram import NgramProposer

TEXT = list(range(100, 140))


def draft(tokens, skipped=0, most=8, proposer=None):
    return (proposer or NgramProposer()).propose([*tokens, -1, -1], len(tokens), skipped, most)


def test_a_longer_match_earns_more_drafts():
    assert [len(draft([*TEXT, 7, *TEXT[:n]])) for n in (2, 3, 4, 6, 20)] == [0, 2, 4, 8, 8]
    assert draft([*TEXT, 7, *TEXT[:4]]) == TEXT[4:8]
    assert draft([*TEXT, 7, *TEXT[:16]], most=30)[:24] == TEXT[16:]


def test_the_longest_match_beats_the_latest():
    assert draft([*TEXT, 7, *TEXT[3:6], 8, 9, *TEXT[:6]])[0] == TEXT[6]


def test_a_token_that_is_being_drawn_is_skipped():
    assert draft([*TEXT, 7, *TEXT[:3]], skipped=1) == []
    assert draft([*TEXT, 7, *TEXT[:4]], skipped=1) == TEXT[5:7]


def test_a_short_period_is_repeated():
    assert draft([1, 2] * 9, most=5) == [1, 2, 1, 2, 1]


def test_bytes_that_match_across_tokens_are_no_match():
    assert draft([1 << 8, 2 << 8, 3 << 8, 4 << 8, 9, 1, 2, 3]) == []


def test_misses_make_it_ask_for_longer_matches_and_hits_for_shorter():
    proposer, tokens = NgramProposer(), [*TEXT, 7, *TEXT[:4]]
    for accepted, drafts in ((0, True), (0, False), (1, True)):
        proposer.observe(accepted)
        assert bool(draft(tokens, proposer=proposer)) == drafts
