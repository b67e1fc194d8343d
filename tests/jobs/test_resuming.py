import gzip
import json
import os
import random
import shutil
from pathlib import Path

import pytest
from jobs.sample_files import mixed_rows, read_rows, write_rows
from safetensors.torch import load_file, save_file

import gpt3dist
from gpt3dist import Generator, run_job
from gpt3dist.checkpoint import Checkpoint
from gpt3dist.jobs.output import Output
from gpt3dist.ops.native.library import ISA_VARIABLE, instruction_sets


class Job:
    def __init__(self, folder, model):
        self.input, self.model = write_rows(folder / "in.jsonl", mixed_rows(20)), model
        self.out, self.record = folder / "out", folder / "out.job"

    def run(self, **changes):
        arguments = {"model": self.model, "max_new_tokens": 5} | changes
        return run_job(self.input, self.out, **arguments)

    def refused(self, cause, **changes):
        before = [path.exists() and path.read_bytes() for path in (self.out, self.record)]
        with pytest.raises(ValueError, match=cause):
            self.run(**changes)
        assert before == [path.exists() and path.read_bytes() for path in (self.out, self.record)]


@pytest.fixture
def job(tiny, tmp_path):
    return Job(tmp_path, tiny)


def test_it_resumes_from_any_byte(job):
    job.run()
    whole, record = job.out.read_bytes(), job.record.read_bytes()
    header, choose = record.index(b"\n") + 1, random.Random(0)
    for cut in [0, 1, len(whole) - 1, len(whole), *choose.sample(range(len(whole)), 12)]:
        begun = len(whole[:cut].splitlines())  # their marks were written first
        kept = choose.randint(header + 18 * begun if cut else 0, len(record))
        job.out.write_bytes(whole[:cut])
        job.record.write_bytes(record[:kept])
        summary = job.run()
        assert (job.out.read_bytes(), job.record.read_bytes()) == (whole, record)
        assert (summary.rows, summary.failed, summary.resumed) == (20, 2, whole[:cut].count(b"\n"))


def test_it_repairs_the_hole_left_by_a_power_cut(job):
    job.run()
    whole = job.out.read_bytes()
    job.out.write_bytes(whole[:700] + bytes(512) + whole[1212:])
    job.run()
    assert job.out.read_bytes() == whole


def test_it_refuses_a_changed_job(job, monkeypatch):
    job.run()
    job.refused(r"max_new_tokens 5 \(now 6\).*--overwrite", max_new_tokens=6)
    job.refused(r"seed unset \(now 1\)", seed=1)
    for change in ({"dtype": "bfloat16"}, {"quantize": "int8"}, {"backend": "torch"}):
        job.refused(f"started with.* {next(iter(change))} ", model="random:tiny", **change)
    if len(instruction_sets()) > 1:
        with monkeypatch.context() as patch:
            patch.setenv(ISA_VARIABLE, next(iter(instruction_sets())))
            job.refused("instruction set", model="random:tiny", device="cpu")
    write_rows(job.input, mixed_rows(19))
    job.refused("different input")
    write_rows(job.input, [*mixed_rows(20)[:3], {"prompt": "new"}, *mixed_rows(21)[4:]])
    job.refused("different input at line 4")
    assert job.run(overwrite=True).rows == len(read_rows(job.out)) == 21


def test_one_changed_weight_is_noticed_and_a_moved_model_is_not(tmp_path, monkeypatch):
    gpt3dist.convert("random:tiny", tmp_path / "model")
    job = Job(tmp_path, tmp_path / "model")
    job.run()
    assert job.run(model=shutil.copytree(job.model, tmp_path / "copy")).resumed == 20
    with monkeypatch.context() as patch:
        patch.delattr(Checkpoint, "fingerprint")  # untouched files are not read again
        assert job.run().resumed == 20
    [file] = job.model.glob("*.safetensors")
    before, tensors = file.stat(), {name: x.clone() for name, x in load_file(file).items()}
    max(tensors.values(), key=lambda x: x.numel())[3, 40] += 0.01
    save_file(tensors, file, {"format": "pt"})
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    job.refused("different model")


def test_a_nan_in_the_weights_is_an_error(tmp_path):
    gpt3dist.convert("random:tiny", tmp_path / "model")
    [file] = (tmp_path / "model").glob("*.safetensors")
    save_file({name: x * float("nan") for name, x in load_file(file).items()}, file)
    job = Job(tmp_path, tmp_path / "model")
    assert job.run().failed == 20
    assert "NaN" in read_rows(job.out)[0]["error"]


def test_it_leaves_other_files_alone(job):
    job.out.write_text("my notes\n")
    job.refused("--overwrite")
    job.out.unlink()
    job.record.write_text("more notes\n")
    job.refused("not a job's record")
    job.run(overwrite=True)
    whole = job.out.read_bytes()
    saved_again = whole.decode().encode("utf-16-le"), gzip.compress(whole, mtime=0)
    for edited in (whole.replace(b"r3", b"r4"), whole + b'{"id": 1}\n', b"my notes", *saved_again):
        job.out.write_bytes(edited)
        job.refused("is not what the job wrote")
    job.record.write_bytes(job.record.read_bytes().replace(b": 2,", b": 3,", 1))
    job.refused("format 3.*upgrade")
    with pytest.raises(ValueError, match="is the input"):
        run_job(job.input, job.input, job.model, overwrite=True)


def test_an_output_is_not_shared(job):
    with Output(job.out, overwrite=False):
        job.refused("another job", overwrite=True)


def test_a_job_that_cannot_start_changes_nothing(job):
    job.refused("beam_width", n=3, beam_width=2)
    job.run()
    job.refused("no preset", model="random:nothing", overwrite=True)


def test_version_1_resumes(tmp_path, monkeypatch):
    """The stored job was cut off in its third line."""
    shutil.copytree(Path(__file__).with_name("version_1"), tmp_path, dirs_exist_ok=True)
    monkeypatch.setenv(ISA_VARIABLE, next(iter(instruction_sets())))
    stored = (tmp_path / "out.jsonl").read_bytes()
    with Generator("random:tiny", device="cpu") as generator:
        summary = run_job(tmp_path / "in.txt", tmp_path / "out.jsonl", generator, max_new_tokens=3)
    assert (summary.rows, summary.resumed) == (4, 2)
    assert (tmp_path / "out.jsonl").read_bytes().startswith(stored)
    assert [row["id"] for row in read_rows(tmp_path / "out.jsonl")] == [1, 2, 3, 4]


def test_a_job_that_0_3_started_on_a_real_model_resumes(tmp_path, monkeypatch, caplog):
    """Its model lay elsewhere, so the fingerprint is compared. It was cut off in its third line."""
    shutil.copytree(Path(__file__).with_name("release_0_3"), tmp_path, dirs_exist_ok=True)
    monkeypatch.setenv(ISA_VARIABLE, "portable")
    out, model = tmp_path / "out.jsonl", "HuggingFaceTB/SmolLM2-135M-Instruct"
    stored, options = out.read_bytes(), {"max_new_tokens": 3, "stop": ["\n"]}
    summary = run_job(tmp_path / "in.jsonl", out, model, dtype="float32", device="cpu", **options)
    assert (summary.rows, summary.resumed, summary.failed) == (5, 2, 1)
    assert out.read_bytes().startswith(stored)
    assert [row["id"] for row in read_rows(out)] == ["a", 2, "c", "d", "e"]
    assert caplog.text.count("another release") == 1


def test_settings_that_0_3_passed_over_stop_only_a_new_job(tmp_path, monkeypatch):
    """The stored job's model had them in its generation_config.json."""
    monkeypatch.setenv(ISA_VARIABLE, "portable")
    settings = {"do_sample": True, "typical_p": 0.5, "num_beams": 2, "max_new_tokens": 3}
    shutil.copytree(Path(__file__).with_name("release_0_3_settings"), tmp_path, dirs_exist_ok=True)
    gpt3dist.convert("random:tiny", model := tmp_path / "model")
    (model / "generation_config.json").write_text(json.dumps(settings))
    with pytest.raises(ValueError, match="typical_p"):
        run_job(tmp_path / "in.jsonl", tmp_path / "new", model, temperature=1, device="cpu")
    summary = run_job(tmp_path / "in.jsonl", tmp_path / "out.jsonl", model, device="cpu")
    assert (summary.rows, summary.resumed, summary.failed) == (4, 1, 0)
    first, second, *_ = read_rows(tmp_path / "out.jsonl")
    assert first["completions"][0]["score"] is second["completions"][0]["score"] is None  # no beams


@pytest.mark.parametrize("numerics", [None, "native-1", "native-99"])
def test_other_numerics_give_one_warning_while_rows_remain(job, caplog, numerics):
    job.run()
    whole, (header, marks) = job.out.read_bytes(), job.record.read_bytes().split(b"\n", 1)
    saved = json.loads(header)
    saved["arithmetic"]["numerics"] = numerics or saved["arithmetic"]["numerics"]
    job.record.write_bytes(json.dumps(saved).encode() + b"\n" + marks)
    job.out.write_bytes(b"".join(whole.splitlines(keepends=True)[:7]))
    assert (job.run().resumed, job.run().resumed) == (7, 20)
    assert job.out.read_bytes() == whole
    assert caplog.text.count("another release") == (numerics is not None)


def test_weights_replaced_after_loading_are_not_taken_for_the_jobs(tmp_path):
    gpt3dist.convert("random:tiny", folder := tmp_path / "model")
    [file] = folder.glob("*.safetensors")
    with Generator(folder, device="cpu") as generator:
        save_file({name: x + 1 for name, x in load_file(file).items()}, tmp_path / "new")
        (tmp_path / "new").replace(file)
        (job := Job(tmp_path, generator)).run()
    job.refused("different model", model=folder, device="cpu")


@pytest.mark.parametrize("name", ["out.csv", "out.TSV", "out.json", "out.parquet", "out.jsonl.gz"])
def test_a_name_that_promises_another_format_changes_no_job_that_is_under_way(job, name):
    first, job.out, job.record = job.out, job.out.with_name(name), job.out.with_name(f"{name}.job")
    if name.endswith((".json", ".gz")):
        job.refused("does not write.*jsonl")
    run_job(job.input, first, job.model, max_new_tokens=5)
    first.rename(job.out)
    first.with_suffix(".job").rename(job.record)
    assert job.run().resumed == len(read_rows(job.out)) == 20


@pytest.mark.parametrize("sets", [("avx2", "avxvnni"), ("zen5", "avx512bf16")])
@pytest.mark.parametrize(
    "engine", [{}, {"dtype": "bfloat16"}, {"dtype": "float16"}, {"quantize": "int8"}]
)
def test_a_job_moves_between_instruction_sets_that_round_alike(tmp_path, monkeypatch, sets, engine):
    if not set(sets) <= set(instruction_sets()):
        pytest.skip(f"this processor lacks one of {sets}")
    job, settings = Job(tmp_path, "random:tiny"), {"device": "cpu", "logprobs": True, **engine}
    monkeypatch.setenv(ISA_VARIABLE, sets[0])
    job.run(**settings)
    whole = job.out.read_bytes()
    job.out.write_bytes(b"".join(whole.splitlines(keepends=True)[:7]))
    monkeypatch.setenv(ISA_VARIABLE, sets[1])
    assert job.run(**settings).resumed == 7
    assert job.out.read_bytes() == whole


def test_the_record_never_replaces_the_input(tiny, tmp_path):
    (source := tmp_path / "night.job").write_text("a prompt\n")
    with pytest.raises(ValueError, match="is the input"):
        run_job(source, tmp_path / "night", tiny, overwrite=True)
    assert source.read_text() == "a prompt\n"


def test_a_job_that_0_3_started_keeps_its_ranking_of_choices_and_its_fields(tmp_path, monkeypatch):
    """`whole.jsonl` is what that release wrote without a break."""
    shutil.copytree(Path(__file__).with_name("release_0_3_choices"), tmp_path, dirs_exist_ok=True)
    monkeypatch.setenv(ISA_VARIABLE, "portable")
    options = {"choices": ["a", "longer", "bc"], "beam_width": 3, "n": 3, "device": "cpu"}
    assert (
        run_job(tmp_path / "in.txt", tmp_path / "out.jsonl", "random:tiny", **options).resumed == 1
    )
    pairs = zip(read_rows(tmp_path / "out.jsonl"), read_rows(tmp_path / "whole.jsonl"), strict=True)
    for row, theirs in pairs:
        expected = [
            x | {"score": pytest.approx(x["score"], abs=1e-4)} for x in theirs["completions"]
        ]
        assert row["completions"] == expected
