import prism
from tests.torch_backend.job import assert_bits, dist, expected, terms_of, to_tensor, torch


class Elsewhere(torch.Tensor):
    """Stands for a tensor on an accelerator: its values can only be copied in and out."""

    def __new__(cls, values):
        self = cls._make_wrapper_subclass(cls, values.shape, dtype=values.dtype, device="lazy")
        self.hidden = values
        return self

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, function, types, arguments=(), options=None):
        plain = [getattr(argument, "hidden", argument) for argument in arguments]
        if function is torch.ops.aten.detach.default:
            return Elsewhere(plain[0])
        if function is torch.ops.aten._to_copy.default:
            return plain[0].clone()
        assert function is torch.ops.aten.copy_.default, function
        function(*plain)
        return arguments[0]


def values(tensor):
    return getattr(tensor, "hidden", tensor).tolist()


def check_collectives(rank, is_elsewhere):
    def make(*numbers):
        tensor = torch.tensor(numbers)
        return Elsewhere(tensor) if is_elsewhere else tensor

    before = prism.torch.counters()
    dist.broadcast(x := make(rank + 0.5), 1)
    assert values(x) == [1.5]
    dist.all_reduce(x := make(rank + 0.5, -rank), dist.ReduceOp.MAX)
    assert values(x) == [2.5, 0]
    work = dist.all_reduce(x := make(rank + 0.5), dist.ReduceOp.MIN, async_op=True)
    assert values(work.get_future().wait()[0]) == [0.5]
    dist.all_reduce(x := make(2**60 + rank))
    assert values(x) == [3 * 2**60 + 3]
    dist.all_gather(parts := [make(0) for _ in range(3)], make(rank))
    assert list(map(values, parts)) == [[0], [1], [2]]
    dist.all_gather_single(x := make(9, 9, 9), make(rank), async_op=True).wait()
    assert values(x) == [0, 1, 2]
    dist.gather(make(-rank), parts if rank == 2 else None, 2)
    dist.scatter(x := make(9), parts if rank == 2 else None, 2)
    assert values(x) == [-rank]
    dist.all_to_all_single(x := make(9, 9, 9), make(rank, rank + 10, rank + 20))
    assert values(x) == [10 * rank, 10 * rank + 1, 10 * rank + 2]
    # The answer comes only after a collective call, which must not wait behind it.
    receipt = dist.irecv(x := make(9), (rank - 1) % 3)
    dist.barrier()
    dist.send(make(rank), (rank + 1) % 3)
    receipt.wait()
    assert values(x) == [(rank - 1) % 3]
    assert prism.torch.counters() == {**before, "delegated": before["delegated"] + 12}


def test_other_calls_go_to_gloo_and_are_counted(three):
    three.run(check_collectives, False)


def check_staged_sums(rank):
    terms = terms_of(torch.bfloat16, 3, 90)
    x, part = Elsewhere(to_tensor(terms[rank])), Elsewhere(torch.empty(30, dtype=torch.bfloat16))
    dist.reduce_scatter_single(part, x)
    dist.all_reduce(x, dist.ReduceOp.AVG, async_op=True).wait()
    assert_bits(part.hidden, expected(terms)[30 * rank :][:30])
    assert_bits(x.hidden, expected(terms, 3))


def test_tensors_on_another_device_are_staged(three):
    three.run(check_collectives, True)
    three.run(check_staged_sums)


def check_helpers(rank, folder):
    import torch.distributed.checkpoint as checkpoint

    assert dist.get_backend() == dist.group.WORLD.name() == "prism"
    dist.all_gather_object(objects := [None] * 3, {"rank": rank})
    assert objects == [{"rank": 0}, {"rank": 1}, {"rank": 2}]
    x = torch.zeros(1)
    sending = dist.P2POp(dist.isend, torch.tensor([rank + 1.0]), (rank + 1) % 3)
    for work in dist.batch_isend_irecv([sending, dist.P2POp(dist.irecv, x, (rank - 1) % 3)]):
        work.wait()
    assert x.item() == (rank - 1) % 3 + 1
    if rank == 2:
        dist.send(x, 0)
    elif rank == 0:
        assert dist.recv(x) == 2
    checkpoint.save({"weights": torch.arange(4.0)}, checkpoint_id=folder)
    checkpoint.load(state := {"weights": torch.zeros(4)}, checkpoint_id=folder)
    assert state["weights"].tolist() == [0, 1, 2, 3]


def test_objects_batched_messages_and_checkpoints(three, tmp_path):
    three.run(check_helpers, tmp_path)
