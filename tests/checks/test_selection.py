import torch

from mlaserve.server.checks.selection import index_scores


def test_a_nan_shows_in_the_query_of_a_token_that_sees_no_key_yet():
    query, keys, weights = torch.ones(8, 2, 4), torch.ones(2, 4), torch.ones(8, 2)
    query[1, 0, 0] = torch.nan
    scores = index_scores(query, keys, weights, ratio=4)
    assert scores.isnan().any(1).tolist() == [False, True, *[False] * 6]
    assert scores[2:].tolist() == [[0, 0], *[[8, 0]] * 4, [8, 8]]
