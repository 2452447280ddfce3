from statistics import median

from taillens_probe.lab.scenarios import SCENARIOS


def test_scenarios_share_their_chats_and_follow_the_seed():
    healthy, mixed = (SCENARIOS[name].plan(1, 30) for name in ("healthy", "mixed"))
    assert (
        [request for request in mixed if request.route == "chat"]
        == healthy
        != SCENARIOS["healthy"].plan(2, 30)
    )
    documents = [request.prompt_tokens for request in mixed if request.route == "document"]
    assert min(documents) > 10 * median(request.prompt_tokens for request in healthy)
    assert [request.at_s for request in mixed] == sorted(request.at_s for request in mixed)


def test_fresh_tokens_in_front_spoil_a_shared_prefix():
    hit, miss = (
        [r.prompt(0, 1000) for r in SCENARIOS[name].plan(0, 5)] for name in ("prefix-hit", "prefix-miss")
    )
    assert hit[0][:320] == hit[1][:320] == miss[0][8:328]
    assert miss[0][:8] != miss[1][:8]
