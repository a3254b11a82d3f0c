"""An op's real kernel. Each layer of a model repeats the call before it, which is told without building a signature."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from attn_ops._calls import Call
from attn_ops._ops import run
from attn_ops._ops.by_address import ByAddress, attend_by_address
from attn_ops._ops.growth import Growth, growth_from
from attn_ops._ops.guard import Guard, are_aligned, make_guard

NO_REPEAT = object()


class Repeat(NamedTuple):
    """What runs a call again."""

    guard: Guard
    by_address: ByAddress | None
    settings: tuple
    launch: Any


@dataclass(slots=True)
class Latest:
    """An op's last call."""

    launch: Any = None
    repeat: Repeat | None = None
    growth: Growth | None = None
    was_repeated: bool = False


class RealKernel:
    """`lower` makes a call of the op's arguments, and `execute` runs that with its launch."""

    def __init__(self, lower: Callable[..., Call], execute: Callable[[Any, Any], Any]) -> None:
        self.lower, self.execute = lower, execute

    def run(self, *args: Any, **options: Any) -> Any:
        results = self.repeat(args, options)
        return self.run_anew(args, options) if results is NO_REPEAT else results

    def repeat(self, args: tuple, options: Mapping[str, Any]) -> Any:
        """Runs the call if it is like the last, or like that with a few more keys or fewer."""
        if not (cell := run.memo_for(self)):
            return NO_REPEAT
        latest = cell[0]
        if (repeat := latest.repeat) and (addresses := repeat.guard(args, options)):
            _, by_address, settings, launch = repeat
            latest.was_repeated = True
            if by_address and (out := by_address(addresses)) is not None:
                return out
            call = self.lower(*args, **options)
            return self.execute(call, launch) if run.settings_of(call) == settings else NO_REPEAT
        if not (growth := latest.growth) or not growth.guard(args, options):
            return NO_REPEAT
        if not (launch := growth.launch_for(call := self.lower(*args, **options))):
            return NO_REPEAT
        cell[:] = [Latest(launch, self._repeat_of(args, options, call, launch, latest), growth)]
        return self.execute(call, launch)

    def run_anew(self, args: tuple, options: Mapping[str, Any]) -> Any:
        launch, cell = run.launch_for(call := self.lower(*args, **options)), run.memo_for(self)
        latest, growth = cell[0] if cell else Latest(), None
        if type(launch) is type(latest.launch) is run.Prepared and launch.fit is latest.launch.fit:
            growth = latest.growth if launch is latest.launch else growth_from(args, options, call, launch)
        cell[:] = [Latest(launch, self._repeat_of(args, options, call, launch, latest), growth)]
        return self.execute(call, launch)

    def _repeat_of(
        self, args: tuple, options: Mapping[str, Any], call: Call, launch: Any, latest: Latest
    ) -> Repeat | None:
        """A guard is worth making for a call that came twice, or follows one that did."""
        kept = run.memo_for((self, launch))
        if (launch is latest.launch or (latest.was_repeated and not kept)) and are_aligned(*args, *options.values()):
            by_address = attend_by_address(self.lower, args, options, call, launch)
            kept[:] = [Repeat(make_guard(args, options), by_address, run.settings_of(call), launch)]
        return kept[0] if kept else None
