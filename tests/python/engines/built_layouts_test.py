"""Layouts that are built from pieces, their files, and the commands that take those."""

import json
import math
import random

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import tensorferry as ferry
from models import reshard, run_ferry, tiny_model
from tensorferry import Layout, Piece
from weight_harness import as_torch, assert_same, publish

STATE = {
    "experts": torch.arange(2 * 6 * 4.0).view(2, 6, 4),
    "norm": torch.arange(100, 104).bfloat16(),
}
TENSORS = {name: (value.shape, value.dtype) for name, value in STATE.items()}


def two_ranks():
    """Each has one expert, whose interleaved rows it takes apart and transposes, and the norm."""

    def rank(expert):
        halves = [
            Piece("experts", (expert, half, 0), (1, 3, 4), True, None, "w", (half, 0, 0), (1, 2, 1))
            for half in range(2)
        ]
        return {"w": (2, 4, 3), "norm": (6,)}, [*halves, Piece("norm", (0,), (4,))]

    return Layout.build(TENSORS, [rank(0), rank(1)])


def expected_of(rank):
    rows = STATE["experts"][rank]
    padded = torch.cat([STATE["norm"], torch.zeros(2).bfloat16()])
    return {"w": torch.stack([rows[0::2].T, rows[1::2].T]), "norm": padded}


@pytest.fixture
def files(tmp_path):
    """A checkpoint of a family with no preset, and the file of its layout."""
    (tmp_path / "whole").mkdir()
    save_file(STATE, tmp_path / "whole/model.safetensors", {"format": "pt"})
    (tmp_path / "whole/config.json").write_text('{"model_type": "mamba"}')
    two_ranks().save(tmp_path / "my layout.json")
    return tmp_path / "whole", tmp_path / "my layout.json"


def test_describe_lists_a_version_and_moves_nothing(trainer, reader, model):
    publish([trainer] * 2, model, STATE, 1)
    publish([trainer], model, {"a": STATE["norm"], "b": STATE["norm"]}, 2)
    copies = reader.status()["weights"]["copy_count"]
    assert reader.describe(model, 1) == {
        "experts": ((2, 6, 4), "float32"),
        "norm": ((4,), "bfloat16"),
    }
    newest = reader.describe(model)
    assert (list(newest), newest.tied, newest.version.version) == (["a", "b"], {"b": "a"}, 2)
    assert reader.status()["weights"]["copy_count"] == copies
    with pytest.raises(ferry.NotFound):
        reader.describe(model, 3)


def test_a_built_layout_fetches_publishes_and_survives_a_file(trainer, reader, model, tmp_path):
    publish([trainer] * 2, model, STATE, 1)
    two_ranks().save(tmp_path / "layout.json")
    layout = Layout.load(tmp_path / "layout.json")
    assert [layout.pieces(rank) for rank in range(2)] == [two_ranks().pieces(r) for r in range(2)]
    for rank in range(2):
        assert_same(as_torch(reader.fetch(model, 1, layout=layout, rank=rank)), expected_of(rank))
        task = reader.publish(model, expected_of(rank), 2, rank, 2, layout, run="job")
    task.wait()
    assert_same(as_torch(trainer.fetch(model, 2)), STATE)


def test_any_steps_and_strides_put_each_element_where_numpy_does(trainer, model):
    rng = random.Random(0)
    state, buffers, pieces, expected = {}, {}, [], {}
    for case in map(str, range(300)):
        shape = [rng.randint(1, 5) for _ in range(rng.randint(1, 4))]
        steps = [rng.choice([1, 1, 2, 3]) for _ in shape]
        offset = [rng.randint(0, 2) for _ in shape]
        whole = [
            at + size * step + rng.randint(0, 1)
            for at, size, step in zip(offset, shape, steps, strict=True)
        ]
        state[case] = np.arange(1, math.prod(whole) + 1).reshape(whole)
        strides, count = [0] * len(shape), rng.choice([1, 1, 2])
        for axis in rng.sample(range(len(shape)), len(shape)):
            strides[axis], count = count, count * (shape[axis] + rng.choice([0, 0, 1]))
        columns = rng.choice([n for n in range(1, count + 1) if count % n == 0])
        buffers[case] = count // columns + 1, columns
        position = (0, rng.randrange(columns))
        pieces.append(Piece(case, offset, shape, position=position, steps=steps, strides=strides))
        expected[case] = np.zeros(buffers[case], np.int64)
        taken = state[case][
            tuple(slice(at, at + n * k, k) for at, n, k in zip(offset, shape, steps, strict=True))
        ]
        start = expected[case].reshape(-1)[position[1] :]
        np.lib.stride_tricks.as_strided(start, shape, [8 * s for s in strides])[...] = taken
    trainer.publish(model, state, 1).wait()
    got = trainer.fetch(model, layout=Layout.build(trainer.describe(model), [(buffers, pieces)]))
    for case, values in expected.items():
        assert np.array_equal(got.tensors[case], values), pieces[int(case)]


@pytest.mark.parametrize(
    "pieces, phrase",
    [
        ([Piece("nor", (0,), (4,))], "rank 0: a piece names the tensor 'nor'"),
        ([Piece("norm", (0,), (4,), buffer="b")], "names the buffer 'b'"),
        ([Piece("norm", (0, 0), (4,))], r"offset of a piece of 'norm' is \(0, 0\)"),
        ([Piece("norm", (2,), (4,))], "do not fit in 'norm'"),
        ([Piece("norm", (0,), (3,), steps=(2,))], "does not fit"),
        ([Piece("norm", (0,), (4,), strides=(2,))], "does not fit"),
        ([Piece("norm", (0,), (2,), steps=(0,))], "give a number from 1"),
        ([Piece("norm", (0,), (4,), transposed=True)], "fewer than two axes"),
        ([Piece("norm", (0,), (4,)), Piece("norm", (0,), (2,), position=(3,))], "overlap"),
        (
            [
                Piece("norm", (0,), (1,)),
                Piece("experts", (0,) * 3, (1,) * 3, False, None, "norm", (1,)),
            ],
            "one dtype",
        ),
        (["norm"], "give a tensorferry.Piece"),
    ],
)
def test_a_bad_piece_is_refused(pieces, phrase):
    with pytest.raises(ferry.InvalidArgument, match=phrase):
        Layout.build(TENSORS, [({"norm": (6,)}, pieces)])


def test_reshard_goes_to_a_layout_file_and_back(files, tmp_path):
    whole, layout = files
    for rank, state in enumerate(reshard(whole, tmp_path / "shards", layout)):
        assert_same(state, expected_of(rank))
    layout.unlink()  # The shards have their own copy.
    reshard(tmp_path / "shards", tmp_path / "back", "hf")
    for name in "model.safetensors", "config.json":
        assert (tmp_path / "back" / name).read_bytes() == (whole / name).read_bytes()


def test_a_layout_file_meets_a_preset(saved, tmp_path):
    config = tiny_model("llama").config
    ferry.layout(config, "vllm:tp=2").save(tmp_path / "vllm.json")
    reshard(saved("llama"), tmp_path / "zero3", "zero3:dp=3")
    by_file = reshard(tmp_path / "zero3", tmp_path / "a", tmp_path / "vllm.json")
    by_preset = reshard(tmp_path / "a", tmp_path / "b", "vllm:tp=2")
    for shards in zip(
        by_file, by_preset, reshard(saved("llama"), tmp_path / "c", "vllm:tp=2"), strict=True
    ):
        assert_same(shards[0], shards[2])
        assert_same(shards[1], shards[2])


def test_reshard_refuses_what_a_layout_file_would_lose_or_misread(files, tmp_path):
    whole, layout = files

    def refusal(source, *flags):
        done = run_ferry("reshard", source, tmp_path / "out", *flags)
        assert done.returncode != 0 and not (tmp_path / "out").exists()
        return done.stderr

    assert "python -m tensorferry.vllm layout" in refusal(whole, "--to", "vllm:tp=2")
    assert "is no layout" in refusal(whole, "--to", whole / "config.json")
    reshard(whole, tmp_path / "shards", layout)
    swapped = [(two_ranks().buffers(rank), two_ranks().pieces(rank)) for rank in (1, 0)]
    Layout.build(TENSORS, swapped).save(tmp_path / "swapped.json")
    assert "was written as" in refusal(
        tmp_path / "shards", "--from", tmp_path / "swapped.json", "--to", "hf"
    )
    save_file(STATE | {"score": torch.ones(1)}, whole / "model.safetensors")
    assert "no place for 'score'" in refusal(whole, "--to", layout)
    assert_same(reshard(whole, tmp_path / "kept", layout, "--ignore", "sc*")[1], expected_of(1))
    save_file({"experts": STATE["experts"], "norms": STATE["norm"]}, whole / "model.safetensors")
    assert "wants 'norm', which the model lacks" in refusal(whole, "--to", layout)


def test_plan_and_export_take_a_layout_file(cluster, trainer, model, files, tmp_path):
    _, layout = files
    layout.write_text(layout.read_text(), "utf-8-sig", newline="\r\n")
    plan = json.loads(
        run_ferry("plan", "transfer", "--from", "hf", "--to", layout, "--json").stdout
    )
    assert (plan["target_ranks"], plan["written_bytes"]) == (2, 48 * 4 + 2 * 4 * 2)

    export = ["--address", cluster.addresses[1], "export", model, tmp_path / "out", "--to", layout]
    publish([trainer], model, STATE | {"score": torch.ones(1)}, 1)
    assert "no place for 'score'" in run_ferry(*export).stderr
    publish([trainer], model, STATE | {"twin": STATE["norm"]}, 2, axis=9)
    assert run_ferry(*export).stderr == ""
    for rank, path in enumerate(sorted((tmp_path / "out").glob("*.safetensors"))):
        assert_same(load_file(path), expected_of(rank))
    assert_same(reshard(tmp_path / "out", tmp_path / "back", "hf")[0], STATE)
