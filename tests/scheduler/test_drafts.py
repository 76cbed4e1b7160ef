from jaxllm.spec_decode.ngram import Drafting, NgramProposer

TEXT = list(range(100, 140))


def draft(tokens, skipped=0, most=8, lookup=None):
    return (lookup or NgramProposer()).draft([*tokens, -1, -1], len(tokens), skipped, most)


def test_a_longer_match_earns_more_guesses():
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
    lookup, tokens = NgramProposer(), [*TEXT, 7, *TEXT[:4]]
    for accepted, guesses in ((0, True), (0, False), (1, True)):
        lookup.judge(accepted)
        assert bool(draft(tokens, lookup=lookup)) == guesses


def test_a_busy_step_has_no_room():
    assert [Drafting(8, 16).room(tokens) for tokens in (1, 4, 5)] == [15, 12, 0]
    assert Drafting(40, 16).room(1) == 40
    assert Drafting(0, 16).room(1) <= 0
