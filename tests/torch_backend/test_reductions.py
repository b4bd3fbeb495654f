import math
import pickle
import warnings
from fractions import Fraction

import numpy as np
import pytest

import prism
from tests.torch_backend.job import TYPES, assert_bits, dist, expected, terms_of, to_tensor, torch

OPS = dist.ReduceOp
PART = 50


def finish(work):
    if work is not None:
        work.wait()


def functional(name):
    from torch.distributed import _functional_collectives

    return getattr(_functional_collectives, name)


def all_reduce(x, rank, op, **how):
    finish(dist.all_reduce(x, op, **how))
    return x, slice(None)


def reduce(x, rank, op, **how):
    before = x.clone()
    finish(dist.reduce(x, 1, op, **how))
    if rank == 1:
        return x, slice(None)
    assert not x.is_floating_point() or torch.equal(x.view(torch.int8), before.view(torch.int8))
    return x[:0], slice(0)


def all_reduce_coalesced(x, rank, op, **how):
    pieces = [x[:7].clone(), x[7:7].clone(), x[7:].view(11, 13).clone()]
    finish(dist.all_reduce_coalesced(pieces, op, **how))
    return torch.cat([piece.view(-1) for piece in pieces]), slice(None)


def coalescing_manager(x, rank, op, async_op):
    with dist._coalescing_manager(async_ops=async_op) as manager:
        dist.all_reduce(x[:9], op)
        dist.all_reduce(x[9:], op)
    manager.wait()
    return x, slice(None)


def reduce_scatter_uneven(x, rank, op, **how):
    edges = [0, 10, 110, 150]
    out = x.new_empty(edges[rank + 1] - edges[rank])
    finish(dist.reduce_scatter(out, list(x.tensor_split(edges[1:-1])), op, **how))
    return out, slice(*edges[rank : rank + 2])


def own_part(rank):
    return slice(rank * PART, (rank + 1) * PART)


def reduce_scatter_single(x, rank, op, **how):
    out, before = x.new_empty(PART), x.clone()
    finish(dist.reduce_scatter_single(out, x, op, **how))
    assert torch.equal(x.view(torch.int8), before.view(torch.int8))
    return out, own_part(rank)


def reduce_scatter_in_place(x, rank, op, **how):
    finish(dist.reduce_scatter_tensor(x[own_part(rank)], x, op, **how))
    return x[own_part(rank)], own_part(rank)


def reduce_scatter_coalesced(x, rank, op, async_op):
    outs = [x.new_empty(10), x.new_empty(40)]
    with dist._coalescing_manager(async_ops=async_op) as manager:
        dist.reduce_scatter_single(outs[0], x[:30], op)
        dist.reduce_scatter_single(outs[1], x[30:], op)
    manager.wait()
    return torch.cat(outs), np.r_[rank * 10 : rank * 10 + 10, 30 + rank * 40 : 70 + rank * 40]


def functional_all_reduce(x, rank, op, async_op):
    return functional("all_reduce")(x, op.name.lower(), dist.group.WORLD).wait(), slice(None)


def functional_reduce_scatter(x, rank, op, async_op):
    out = functional("reduce_scatter_tensor")(x, op.name.lower(), 0, dist.group.WORLD)
    return out.wait(), own_part(rank)


def bare_methods(x, rank, op, async_op):
    dist.group.WORLD.allreduce(x, op=op).wait()
    return x, slice(None)


def strided(x, rank, op, **how):
    spaced = x.new_zeros(15, 20)
    view = spaced[:, ::2].copy_(x.view(15, 10))
    finish(dist.all_reduce(view, op, **how))
    assert not spaced[:, 1::2].any()
    return view.reshape(-1), slice(None)


def parameter(x, rank, op, **how):
    return all_reduce(torch.nn.Parameter(x, x.is_floating_point()), rank, op, **how)


def for_inference(x, rank, op, **how):
    with torch.inference_mode():
        return all_reduce(x.clone(), rank, op, **how)


FORMS = [
    *(all_reduce, reduce, all_reduce_coalesced, coalescing_manager, reduce_scatter_uneven),
    *(reduce_scatter_single, reduce_scatter_in_place, reduce_scatter_coalesced),
    *(functional_all_reduce, functional_reduce_scatter),
    *(bare_methods, strided, parameter, for_inference),
]


def counted(before):
    return {
        kind: n - before[kind] for kind, n in prism.torch.counters().items() if n > before[kind]
    }


def check_form(rank, form):
    warnings.simplefilter("ignore", FutureWarning)
    doubles = np.random.default_rng(1).standard_normal((3, 3 * PART))
    double_sums = np.array([float(sum(map(Fraction, lane))) for lane in doubles.T])
    before = prism.torch.counters()
    for op, divisor in ((OPS.SUM, 1), (OPS.AVG, 3)):
        for async_op in (False, True):
            for dtype in TYPES:
                terms = terms_of(dtype, 3, 3 * PART)
                seen, part = form(to_tensor(terms[rank]), rank, op, async_op=async_op)
                assert_bits(seen, expected(terms, divisor)[part])
            seen, part = form(torch.tensor(doubles[rank]), rank, op, async_op=async_op)
            assert seen.tolist() == (double_sums / divisor)[part].tolist()
    assert counted(before) == {"exact": 12, "gathered": 4}
    seen, part = form(torch.arange(3 * PART) * rank, rank, OPS.SUM, async_op=True)
    assert seen.tolist() == (np.arange(3 * PART) * 3)[part].tolist()
    assert counted(before)["delegated"] == 1


@pytest.mark.parametrize("form", FORMS)
def test_every_entry_point_gives_the_exact_bits(three, form):
    three.run(check_form, form)


def check_odd_tensors(rank):
    values = [1.0, 2.0**-24, 2.0**-60]  # rounding through float64 gives 1
    scalar, empty = torch.tensor(values[rank]), torch.empty(0, 3)
    dist.all_reduce(scalar)
    dist.all_reduce(empty, OPS.AVG)
    assert scalar.item() == 1 + 2.0**-23
    pair = torch.tensor([complex(values[rank], -values[rank])])
    dist.reduce(pair, 0)
    assert rank or pair.item() == complex(1 + 2.0**-23, -1 - 2.0**-23)
    terms = terms_of(torch.float32, 3, 30)
    scaled = to_tensor(terms[rank])
    dist.all_reduce(scaled, dist._make_nccl_premul_sum(0.3))
    with np.errstate(all="ignore"):
        assert_bits(scaled, expected([term * np.float32(0.3) for term in terms]))
    tiny = torch.ones(4, dtype=torch.int32).view(torch.float32)
    torch.set_flush_denormal(True)
    dist.all_reduce(tiny, OPS.AVG)
    torch.set_flush_denormal(False)
    assert tiny.view(torch.int32).tolist() == [1] * 4


def test_scalars_empty_complex_scaled_and_subnormal_tensors(three):
    three.run(check_odd_tensors)


def check_refusals(rank):
    before = prism.torch.counters()
    x = torch.ones(6)
    for call, words in [
        (lambda: dist.all_reduce(x, OPS.PRODUCT), "depends on its order"),
        (lambda: dist.all_reduce(x.to_sparse()), "sparse"),
        (lambda: dist.reduce(x.to(torch.float8_e4m3fn), 0), "float8_e4m3fn has no"),
        (lambda: dist.reduce_scatter_single(torch.ones(3), x), "must be 9 .* not 6"),
        (lambda: dist.reduce_scatter(x, [x, x]), "needs 3 inputs"),
        (lambda: dist.group.WORLD.allreduce_coalesced([x.long(), x]), "both"),
    ]:
        with pytest.raises(prism.InputError, match=words):
            call()
    # A caller in C++ may go past the Python methods, and must find no inexact back end there.
    with pytest.raises(RuntimeError, match="No backend"):
        dist.ProcessGroup._get_backend(dist.group.WORLD, x.device)
    assert counted(before) == {}


def test_what_cannot_be_reproducible_raises(three):
    three.run(check_refusals)


def check_mismatch(rank):
    work = dist.all_reduce(torch.ones(5 + (rank == 2)), async_op=True)
    with pytest.raises(prism.MismatchError, match=r"rank 2 called .*\(6,\)") as caught:
        work.wait()
    assert isinstance(pickle.loads(pickle.dumps(caught.value)), dist.DistBackendError)
    with pytest.raises(RuntimeError, match="ranks disagree"):
        work.get_future().wait()
    assert all_reduce(torch.ones(1), rank, OPS.SUM)[0].item() == 3


def test_a_mismatch_raises_everywhere_and_the_group_goes_on(three):
    three.run(check_mismatch)


def start_calls(rank):
    global pending
    tensors = [torch.full((length,), rank + 1.0) for length in (100_000, 3, 5000)]
    pending = tensors, [dist.all_reduce(tensor, async_op=True) for tensor in tensors]
    return [work.is_completed() for work in pending[1]]


def finish_calls(rank):
    tensors, works = pending
    last = torch.ones(2)
    dist.all_reduce(last)
    assert all(work.is_completed() for work in works)
    assert [tensor.unique().tolist() for tensor in (*tensors, last)] == [[6], [6], [6], [3]]
    assert works[1].get_future().wait()[0] is tensors[1]

    def sum_again(future):
        return dist.all_reduce(future.value()[0], async_op=True).get_future().wait()[0]

    again = dist.all_reduce(last, async_op=True).get_future().then(sum_again)
    assert again.wait().tolist() == [27, 27]


def test_async_calls_return_at_once_and_keep_their_order(three):
    assert three.run(start_calls, ranks=[0, 1]) == [[False] * 3] * 2
    three.run(start_calls, ranks=[2])
    three.run(finish_calls)


def check_subgroups(rank):
    terms = terms_of(torch.float32, 3, 60)
    pair, alone = dist.new_group([1, 2]), dist.new_group([0])
    x, y = to_tensor(terms[rank]), to_tensor(terms[rank])
    group, members = (pair, terms[1:]) if rank else (alone, terms[:1])
    dist.all_reduce(x, OPS.AVG, group)
    assert_bits(x, expected(members, len(members)))
    dist.reduce(y, 2 if rank else 0, group=group)
    assert_bits(y, terms[1] if rank == 1 else expected(members))
    dist.broadcast(y, 2 if rank else 0, group)
    assert_bits(y, expected(members))
    assert prism.torch.counters(group) == {"exact": 2, "gathered": 0, "delegated": 1}
    dist.destroy_process_group(group)
    with pytest.raises(prism.InputError, match="destroyed"):
        group.barrier()


def test_subgroups(three):
    three.run(check_subgroups)


def test_float64_sums_are_correctly_rounded_in_any_order():
    from prism.torch.doubles import sum_rows

    rng, top = np.random.default_rng(2), np.finfo(float).max
    edges = [0.0, -0.0, top, -top, np.inf, -np.inf, np.nan, 1, 2.0**-53, 2.0**-200, 5e-324]
    rows = np.hstack(
        [
            rng.standard_normal((4, 8200)) * 2.0 ** rng.integers(-70, 70, (4, 8200)),
            np.frombuffer(rng.bytes(16000)).reshape(4, -1),
            rng.choice(edges, (4, 2000)),
            np.full((4, 1), -0.0),
        ]
    )

    def right_sum(terms):
        if specials := [term for term in terms if not math.isfinite(term)]:
            return math.nan if math.isnan(sum(specials)) else sum(specials)
        exact = sum(map(Fraction, terms))
        if abs(exact) >= 2**1024 - 2**970:
            return math.inf if exact > 0 else -math.inf
        return float(exact) if any(terms) else sum(terms, -0.0)

    right = np.array([right_sum(lane) for lane in rows.T.tolist()])
    for _ in range(3):
        sum_rows(rng.permutation(rows), out := np.empty(len(right)))
        np.testing.assert_array_equal(out.view(np.uint64), right.view(np.uint64))
