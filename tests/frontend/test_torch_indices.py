"""Scatters, ranking and distances, held to torch."""

import math

import pytest
import torch
from oracle import assert_matches

import fpgaexpr as fx
from fpgaexpr.frontend.torch import trace
from fuzz.networks import Net

_RANDOM = torch.Generator().manual_seed(0)
NODES, MESSAGES = torch.randn(6, 3, generator=_RANDOM), torch.randn(9, 3, generator=_RANDOM)
RECEIVERS = torch.tensor([3, 0, 3, 5, 3, 0, 1, 3, 3])  # nodes 2 and 4 get nothing
SCATTERED = torch.randint(6, (8, 2), generator=_RANDOM)  # smaller than both, and uneven


def aggregate(x, messages, receivers, scattered):
    index = receivers[:, None].expand(-1, 3)
    reduced = [
        x.scatter_reduce(0, index, messages, how, include_self=own)
        for how in ("sum", "mean", "prod", "amax", "amin")
        for own in (True, False)
    ]
    return (
        *reduced,
        x.index_add(0, receivers, messages, alpha=-2),
        x.T.index_add(1, receivers, messages.T),
        x.index_put((receivers - 6,), messages, accumulate=True),
        x.scatter_add(0, scattered, messages),
        x.scatter(0, scattered[:1], messages),
        torch.zeros(6, dtype=torch.int64).scatter_add_(0, receivers, torch.ones_like(receivers))
        + x.T,
    )


def test_scatters_over_a_constant_edge_list():
    def forward(_, x, messages):
        pairs = x.index_put((RECEIVERS, RECEIVERS % 2), messages[:, 0], accumulate=True)
        return pairs, *aggregate(x, messages, RECEIVERS, SCATTERED)

    assert_matches(trace(Net(forward).eval(), [NODES, MESSAGES]))


def test_scatters_over_an_edge_list_that_is_an_input():
    model = Net(lambda _, *inputs: aggregate(*inputs)).eval()
    traced = trace(model, [NODES, MESSAGES, RECEIVERS, SCATTERED])
    assert_matches(
        traced, [y.numpy() for y in (NODES, MESSAGES, RECEIVERS.flip(0) // 2, 5 - SCATTERED)]
    )


def test_a_constant_edge_list_costs_one_term_for_each_edge():
    model = Net(lambda _, y, edges: torch.zeros(6, 3).index_add_(0, edges, y)).eval()
    program = fx.trace(model, MESSAGES, RECEIVERS, constants={"inputs_1": RECEIVERS})
    assert_matches(program.traced)
    sums = [stage for stage in program.ir.stages() if stage.reduce_axes]
    assert 0 < sum(math.prod(axis.size for axis in s.domain) for s in sums) <= MESSAGES.numel()


def test_accumulating_at_several_computed_indices_names_the_way_out():
    model = Net(lambda _, x, i: x.index_put((i, i % 3), torch.ones(9), accumulate=True)).eval()
    with pytest.raises(fx.Error, match="constants"):
        fx.trace(model, NODES, RECEIVERS)


def test_ranking():
    def forward(_, x):
        best, where = x.topk(2, 0)
        ranked = *x.sort(descending=True), *x.kthvalue(3, 0), *x[1:].median(0, True), x.median()
        return best, (-x).gather(0, where), x.topk(1, largest=False)[1], x.argsort(0), *ranked

    assert_matches(trace(Net(forward).eval(), [MESSAGES]))


def test_distances_and_a_sparse_adjacency_matrix():
    def forward(net, x):
        distances = [torch.cdist(x[None], NODES, p) for p in (1, 2, 3, math.inf)]
        return torch.sparse.mm(net.adjacency, x), *distances

    model = Net(forward).eval()
    model.adjacency = torch.eye(9)[RECEIVERS].to_sparse()
    assert_matches(trace(model, [MESSAGES]))
