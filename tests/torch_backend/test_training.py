import copy
from pathlib import Path

import pytest

import prism
from tests.torch_backend.job import TYPES, assert_bits, dist, expected, to_array, torch

nn, DDP = torch.nn, torch.nn.parallel.DistributedDataParallel


def network(dtype=torch.float32):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 9), nn.Tanh(), nn.Linear(9, 3)).to(dtype)


def backward(model, seed):
    inputs = torch.randn(5, 6, generator=torch.Generator().manual_seed(seed))
    model(inputs.to(next(model.parameters()).dtype)).square().sum().backward()


def terms_by_parameter(model, seeds):
    """Each micro-batch's gradients, worked out with no process group."""
    rows = []
    for seed in seeds:
        backward(alone := copy.deepcopy(model), seed)
        rows.append([to_array(parameter.grad) for parameter in alone.parameters()])
    return list(zip(*rows, strict=True))


def check_ddp(rank, options):
    for dtype in TYPES:
        model = network(dtype)
        terms = terms_by_parameter(model, range(3))
        ddp = DDP(model, **options)
        ddp.register_comm_hook(None, prism.torch.allreduce_hook)
        for _ in range(3):  # DDP rebuilds its buckets after the first step
            ddp.zero_grad()
            backward(ddp, rank)
            for parameter, its_terms in zip(model.parameters(), terms, strict=True):
                assert_bits(parameter.grad, expected(its_terms, 3))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"bucket_cap_mb": 1e-5, "gradient_as_bucket_view": True},
        {"find_unused_parameters": True},
        {"static_graph": True},
    ],
    ids=lambda options: next(iter(options), "default"),
)
def test_the_hook_sums_and_then_divides(three, options):
    three.run(check_ddp, options)


def check_large_buckets(rank):
    model = nn.Module()
    model.weights = weights = nn.ParameterList([torch.zeros(100_000) for _ in range(3)])
    model.forward = lambda factor: sum((each * factor).sum() for each in weights)
    ddp = DDP(model, bucket_cap_mb=0.3, gradient_as_bucket_view=True)
    ddp.register_comm_hook(None, prism.torch.allreduce_hook)
    ramp, places = torch.arange(100_000.0), []
    for step in range(4):
        ddp.zero_grad(set_to_none=False)
        ddp(ramp * (rank + step)).backward()
        assert all(torch.equal(each.grad, ramp * (1 + step)) for each in weights)
        places.append(weights[0].grad.data_ptr())
    assert places[1] == places[2] == places[3]
    maps = [line.split() for line in Path("/proc/self/maps").read_text().splitlines()]
    shared = [[int(edge, 16) for edge in row[0].split("-")] for row in maps if row[1] == "rw-s"]
    assert any(start <= places[3] < end for start, end in shared)


def test_the_hook_moves_large_buckets_into_shared_memory(three):
    three.run(check_large_buckets)


def check_plain_ddp(rank):
    model = network()
    terms = terms_by_parameter(model, range(3))
    ddp = DDP(model)
    backward(ddp, rank)
    for parameter, its_terms in zip(model.parameters(), terms, strict=True):
        assert_bits(parameter.grad, expected([term * (1 / 3) for term in its_terms]))
    backward(ddp, rank)  # from now on DDP makes no calls but its sums
    with pytest.raises(RuntimeError, match="ranks disagree"):
        if rank:
            backward(ddp, rank)
        else:
            dist.all_reduce(torch.ones(1))


def test_ddp_without_the_hook_is_exact_and_survives_an_error(three):
    three.run(check_plain_ddp)


def check_fsdp(rank):
    from torch.distributed.fsdp import fully_shard

    model = network()
    terms = terms_by_parameter(model, range(3))
    for module in (model[0], model):
        fully_shard(module)
    backward(model, rank)
    for parameter, its_terms in zip(model.parameters(), terms, strict=True):
        assert_bits(parameter.grad.full_tensor(), expected(its_terms, 3))
    with pytest.raises(prism.InputError, match=r"0\.weight is sharded"):
        prism.torch.GradientAccumulator(model)


def test_fsdp2(three):
    three.run(check_fsdp)


def check_accumulator(rank):
    for dtype, bucket_mb, wrap in zip(TYPES, (25, 1e-4, 25), (None, None, DDP), strict=True):
        model = network(dtype)
        terms = terms_by_parameter(model, range(7))
        model = wrap(model) if wrap else model
        accumulator = prism.torch.GradientAccumulator(model, bucket_cap_mb=bucket_mb)
        for edges in ([0, 3, 5, 7], [0, 0, 7, 7], [0, 1, 2, 7]):  # and never zero_grad
            for seed in range(edges[rank], edges[rank + 1]):
                backward(model, seed)
                accumulator.add()
            accumulator.allreduce(divide_by=7)
            for parameter, its_terms in zip(model.parameters(), terms, strict=True):
                assert_bits(parameter.grad, expected(its_terms, 7))


def test_the_accumulator_ignores_how_micro_batches_are_dealt(three):
    three.run(check_accumulator)


def check_partial_gradients(rank):
    model = nn.ParameterDict({name: torch.ones(2) for name in ("frozen", "rare", "unused")})
    model["short"], model["frozen"].requires_grad = torch.ones(2, dtype=torch.float16), False
    accumulator = prism.torch.GradientAccumulator(model)
    (model["short"].sum() + (5 * model["rare"].sum() if rank == 1 else 0)).backward()
    accumulator.add()
    accumulator.allreduce()
    assert model["rare"].grad.tolist() == [5, 5]
    assert model["short"].grad.tolist() == [3, 3]
    assert model["frozen"].grad is model["unused"].grad is None
    accumulator.allreduce()
    assert model["short"].grad is None
    model["frozen"].requires_grad = True
    with pytest.raises(prism.InputError, match="frozen has been unfrozen"):
        accumulator.add()
    with pytest.raises(prism.InputError, match="divide_by is 0"):
        accumulator.allreduce(0)
    with pytest.raises(prism.InputError, match=r"0\.weight is torch\.float64"):
        prism.torch.GradientAccumulator(network(torch.float64))


def test_unused_frozen_and_mixed_parameters(three):
    three.run(check_partial_gradients)


def test_the_accumulator_needs_our_group():
    with pytest.raises(prism.InputError, match='init_process_group\\("prism"\\)'):
        prism.torch.GradientAccumulator(network())
