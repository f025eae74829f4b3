"""How the processes of a run wait for each other and agree."""

import datetime
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import distributed

from mlm_recipe.messages import RecipeError, describe_error

Result = TypeVar("Result")
PATIENCE = datetime.timedelta(
    days=20
)  # preparing has no time limit, and a process that dies is noticed at once


class Team:
    """Talks over the CPU, so that no message makes a host wait for its accelerator."""

    def __init__(self) -> None:
        self.group: Any = None
        self.rank, self.size = 0, 1
        if distributed.is_initialized():
            self.group = distributed.new_group(backend="gloo", timeout=PATIENCE)
            self.rank, self.size = distributed.get_rank(), distributed.get_world_size()
        self.is_main = self.rank == 0

    def gather(self, value: Result) -> list[Result]:
        values = [value] * self.size
        if self.group is not None:
            distributed.all_gather_object(values, value, self.group)
        return values

    def largest(self, *values: float) -> list[float]:
        if self.group is None:
            return list(values)
        shared = torch.tensor(values, dtype=torch.float64)
        distributed.all_reduce(shared, distributed.ReduceOp.MAX, self.group)
        return shared.tolist()

    def each(self, work: Callable[[], Result]) -> Result:
        """Does the work in every process. If it fails in one it fails in all, with one message."""
        if self.group is None:
            return work()
        problem = None
        try:
            result = work()
        except (RecipeError, OSError) as error:
            problem = describe_error(error) + ("" if self.is_main else f" (In process {self.rank}.)")
        if problems := [found for found in self.gather(problem) if found]:
            raise self.shared_error(problems[0])
        return result

    def first(self, work: Callable[[], Result]) -> Result:
        """Does the work in the main process, and gives its result to all."""
        result: Any = self.each(work if self.is_main else lambda: None)
        return self.gather(result)[0]

    def shared_error(self, message: str) -> RecipeError:
        error = RecipeError(message)
        error.is_told_elsewhere = not self.is_main
        return error

    def leave(self) -> None:
        if self.group is not None:
            distributed.barrier(self.group)
            distributed.destroy_process_group()
            self.group = None  # which ends its threads; one that outlives the interpreter aborts the process
