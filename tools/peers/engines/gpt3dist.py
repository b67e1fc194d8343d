"""gpt3dist, with its defaults."""

from gpt3dist import Generator

from . import Job


class Engine:
    interruptible = False

    def __init__(self, model: str, precision: str, threads: int, variant: str) -> None:
        kind = {"quantize": "int8"} if precision == "int8" else {"dtype": precision}
        self._generator = Generator(model, device="cpu", threads=threads, **kind)

    def run(self, job: Job) -> list[list[int]]:
        return [result.tokens for result in self._generator.generate(job.prompts, **job.options)]
