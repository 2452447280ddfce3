"""The time zone in which a page shows its times."""

from dataclasses import dataclass
from datetime import datetime, timedelta, timezone

from taillens.base.times import moment_of, parse_time_ns
from taillens_collectors.core.options import ReadOptions


@dataclass(frozen=True)
class Zone:
    """One offset for a whole view: an axis that followed a clock change would fold back on itself."""

    offset: timedelta = timedelta(0)

    @classmethod
    def named(cls, name: str | None, at_ns: int) -> "Zone":
        zone = ReadOptions(time_zone=name).zone()
        return cls(moment_of(at_ns).astimezone(zone).utcoffset() or timedelta(0))

    @property
    def label(self) -> str:
        return timezone(self.offset).tzname(None)

    def wall(self, time_ns: int) -> datetime:
        return (moment_of(time_ns) + self.offset).replace(tzinfo=None)

    def exact(self, time_ns: int) -> str:
        return self.wall(time_ns).isoformat(" ", "milliseconds")

    def range(self, start_ns: int, end_ns: int, tenths: bool = True) -> str:
        digits = 21 if tenths and end_ns - start_ns < 10**10 else 19  # for an interval of a few seconds
        start, end = (self.exact(time_ns)[:digits] for time_ns in (start_ns, end_ns))
        return f"{start} to {end[11:] if end[:10] == start[:10] else end} {self.label}"

    def parse_ns(self, text: str) -> int | None:
        """As `parse_time_ns`, but a time without an offset is in this zone."""
        try:
            moment = datetime.fromisoformat(text.strip())
        except ValueError:
            return parse_time_ns(text)
        return parse_time_ns(moment if moment.tzinfo else moment.replace(tzinfo=timezone(self.offset)))


UTC = Zone()
