"""The methods of one run: those that `all` adds, and those that drop out on the way."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from lightning_clip.config.run import Config
from lightning_clip.methods.base import Method, Pool, Prompts
from lightning_clip.methods.registry import ALL, CATALOG, make_method, method_name
from lightning_clip.methods.running import MethodError, fit_method
from lightning_clip.utils.errors import UserError


class Lineup:
    """A method that the config names must run. One that `all` adds runs if the data allows it."""

    def __init__(self, config: Config) -> None:
        names = [name for word in config.methods for name in (CATALOG if word == ALL else [word])]
        self.methods: dict[str, Method] = {  # unfitted, less those that are left out
            name: make_method(name, config.settings.get(name, {})) for name in names
        }
        self.named = [self.methods[name] for name in config.methods if name != ALL]
        self.added = [name for name in self.methods if name not in config.methods]
        self.left_out: dict[str, list[str]] = defaultdict(list)  # names, by the reason
        self.failures: dict[str, UserError] = {}

        refuse_leaks(self.named, config.data.evaluate)
        for name in self.added:
            with self.attempt(name):
                if "captions" in self.methods[name].uses:
                    raise UserError("captioning can take hours, so name them to run them")
                refuse_leaks([self.methods[name]], config.data.evaluate)

    def pools(self) -> set[str]:
        return {split for method in self.methods.values() for split in method.pool}

    def fit(self, name: str, prompts: Prompts, pool: Pool) -> Method:
        method = self.methods[name]
        if name in self.added:  # the others were checked before any model loaded
            method.check(prompts.task)
            method.check_pool(pool.labels)
        return fit_method(method, prompts, pool)

    @contextmanager
    def attempt(self, name: str, is_scored: bool = False) -> Iterator[None]:
        """Note what stops this method, so that the run goes on with the others."""
        try:
            yield
        except UserError as error:
            if name in self.added and not (is_scored or isinstance(error, MethodError)):
                reason = str(error).removeprefix(f"{name} ").partition(". ")[0]
                self.left_out[reason].append(name)
                del self.methods[name]
            else:
                self.failures[name] = error

    def about_left_out(self) -> str:
        groups = (f"{', '.join(names)} ({reason})" for reason, names in self.left_out.items())
        return f"{ALL} leaves out {'; '.join(groups)}."


def joined_failures(failures: dict[str, UserError], ending: str = "") -> UserError:
    """One line for them all. Its traceback leads to the first."""
    lines = [
        str(error) if name in str(error) else f"{name}: {error}" for name, error in failures.items()
    ]
    joined = UserError(" ".join([*lines, ending]).strip())
    joined.__cause__ = next(iter(failures.values()))
    return joined


def refuse_leaks(methods: Iterable[Method], evaluated: str) -> None:
    for method in methods:
        if evaluated in method.pool and method.uses & {"class", "attribute"}:
            name = method_name(method)
            raise UserError(
                f"{name} would fit on the labels of {evaluated}, the split that is scored. "
                f"Take {evaluated} out of settings.{name}.pool."
            )
