"""A table's index, as a number of steps since its first row."""

import datetime
import numbers
from typing import Literal, NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt
import pandas as pd
from jaxtyping import Float

from gpjax_graph.typing import Given, Host

Period: TypeAlias = float | str | datetime.timedelta | np.timedelta64 | None
Scale = Literal["numbers", "elapsed", "wall", "weekdays", "months", "month ends"]
_DAY, _EPOCH = np.timedelta64(1, "D"), pd.Timestamp(0)
_NUMBERS = "integer", "floating", "mixed-integer-float", "empty"
_DURATIONS = "timedelta64", "timedelta"
_DATES = "datetime64", "datetime", "date", "period", *_DURATIONS
_DAYS_IN = {"weekdays": 7 / 5, "months": 365.25 / 12, "month ends": 365.25 / 12}


def _dates(index: pd.Index) -> pd.DatetimeIndex:
    if index.inferred_type in _DURATIONS:
        return _EPOCH + pd.to_timedelta(index)
    if index.inferred_type == "period":
        return index.to_timestamp()
    # Fixed offsets from UTC, as in a file, change with daylight saving.
    mixed = index.dtype == object and getattr(index[0], "tzinfo", None) is not None
    return pd.DatetimeIndex(pd.to_datetime(index, utc=True) if mixed else index)


def _usual_gap(places: Float[Host, " T"]) -> float:
    """The commonest, or the median if none repeats."""
    gaps = np.sort(np.diff(np.unique(places)))
    sizes, counts = np.unique(logs := np.log(gaps).round(4), return_counts=True)
    usual = sizes[counts.argmax()] if counts.max() > 1 else logs[(len(logs) - 1) // 2]
    return float(gaps[logs == usual].mean())


class Clock(NamedTuple):
    scale: Scale
    first: pd.Index  # the earliest label, alone
    step: float = 1.0  # in days, weekdays or months, for dates

    @classmethod
    def of(cls, index: pd.Index) -> "Clock":
        """On the scale where the index is most regular."""
        if index.inferred_type not in _NUMBERS + _DATES:
            raise ValueError(
                f"The table's index must be numbers or dates; got "
                f"{index.inferred_type} values. Convert it with pd.to_datetime, or "
                "pivot the table so that it has a row per time."
            )
        if index.dropna().nunique() < 2:
            raise ValueError(
                "The table needs at least two times; for one, use GraphGPRegressor."
            )
        first = index.dropna().sort_values()[:1]

        def on(scale: Scale) -> tuple[Clock, bool]:
            places = cls(scale, first)._places(index)
            clock = cls(scale, first, _usual_gap(places))
            whole = not (clock.steps(index) % 1).any()
            return clock, whole and len(np.unique(places)) == len(places)

        if index.inferred_type in _NUMBERS:
            return on("numbers")[0]
        elapsed, even = on("elapsed")
        if index.inferred_type in _DURATIONS:
            return elapsed
        dates = _dates(index).tz_localize(None)
        if (dates - dates.normalize()).nunique() == 1:
            if dates.is_month_end.all():
                return on("month ends")[0]
            if dates.day.nunique() == 1 and dates.day[0] <= 28:
                return on("months")[0]
        wall, regular = on("wall") if dates.is_unique else (elapsed, False)
        if (
            regular
            and wall.step == 1
            and len(dates) > 10
            and dates.day_of_week.max() < 5
        ):
            return on("weekdays")[0]
        return wall if regular and (wall.step >= 1 or not even) else elapsed

    def labels(self, times: Given[npt.ArrayLike]) -> pd.Index:
        """Users' times, of which there may be one, with any text read as dates."""
        index = pd.Index(times if np.ndim(times) else [times], name=self.first.name)
        if self.scale != "numbers" and index.inferred_type == "string":
            return index.astype(self.first.dtype)
        return index

    def _places(self, index: pd.Index) -> Float[Host, " T"]:
        numeric, found = self.scale == "numbers", index.inferred_type
        if not len(index):
            return np.empty(0)
        if found not in (_NUMBERS if numeric else _DATES):
            raise ValueError(
                f"The fitted table's times are {'numbers' if numeric else 'dates'}, "
                f"but these are {found} values. Give times of the same kind."
            )
        if index.hasnans or (numeric and np.isinf(index.to_numpy(float)).any()):
            raise ValueError("A time is missing or infinite. Drop those rows.")
        if numeric:
            exact = index.dtype.kind in "iu" and self.first.dtype.kind in "iu"
            both = (
                x.to_numpy(np.int64 if exact else float) for x in (index, self.first)
            )
            return 1.0 * np.subtract(*both)
        dates, first = _dates(index), _dates(self.first)
        if (dates.tz is None) != (first.tz is None):
            raise ValueError(
                "Only some of the times have a time zone. Give these the same as the "
                "fitted table's, with tz_localize."
            )
        if first.tz is not None:
            zone = "UTC" if self.scale == "elapsed" else first.tz
            dates, first = (
                x.tz_convert(zone).tz_localize(None) for x in (dates, first)
            )
        moments = np.concatenate([first, dates]) + _DAY * (self.scale == "month ends")
        whole, length = moments[:1], 1
        if self.scale == "weekdays":
            whole = moments.astype("M8[D]")
        elif self.scale in _DAYS_IN:
            whole, length = moments.astype("M8[M]"), 31
        counts = (
            np.busday_count(whole[0], whole)
            if self.scale == "weekdays"
            else (whole - whole[0]).astype(int)
        )
        places = counts + (moments - whole) / _DAY / length
        return places[1:] - places[0]

    def steps(self, index: pd.Index) -> Float[Host, " T"]:
        """Rounded, so that equal times from two tables are equal."""
        return (self._places(index) / self.step).round(6)

    def after(self, index: pd.Index, count: int) -> pd.Index:
        """The labels that follow the latest of these."""
        last, ahead = index[[self.steps(index).argmax()]], np.arange(1, count + 1)
        if self.scale == "numbers":
            whole = last.dtype.kind in "iu" and self.step.is_integer()
            step = int(self.step) if whole else self.step
            return pd.Index(np.array(last.tolist()) + step * ahead, name=index.name)
        start, size = _dates(last)[0], round(self.step)
        length = pd.Timedelta(days=self.step).round("us")
        offset = {
            "weekdays": pd.offsets.BDay(),
            "months": pd.DateOffset(months=size),
            "month ends": pd.offsets.MonthEnd(size),
        }.get(self.scale, length)
        if self.scale == "elapsed":
            dates = start + pd.to_timedelta(ahead * length)
        else:
            dates = pd.date_range(start.tz_localize(None), None, count + 1, offset)[1:]
            dates = dates.tz_localize(start.tz, np.ones(count, bool), "shift_forward")
        if index.inferred_type == "period":
            dates = dates.to_period(index.freq)
        elif index.inferred_type in _DURATIONS:
            dates = dates - _EPOCH
        elif index.inferred_type == "date":
            dates = dates.date
        return pd.Index(dates, index.dtype, name=index.name)

    def period(self, period: Given[Period]) -> float | None:
        """In steps."""
        if period is None:
            return None
        steps = np.nan
        if isinstance(period, str | datetime.timedelta | np.timedelta64):
            if self.scale == "numbers":
                raise ValueError(
                    f"period={period!r} is a duration, but the table's index is "
                    "numbers. Give it in steps, or index the table by date."
                )
            steps = _days(period) / self.step / _DAYS_IN.get(self.scale, 1)
            steps = round(steps, 1 if "month" in self.scale else 6)
        elif isinstance(period, numbers.Real):
            steps = float(period)
        if not 2 <= steps < np.inf:
            raise ValueError(
                "period must be a number of steps, or a duration such as '1D' or "
                f"'365.25D', and span at least two steps; got {period!r}."
            )
        return steps


def _days(duration: str | datetime.timedelta | np.timedelta64) -> float:
    try:
        return pd.Timedelta(duration) / _DAY
    except ValueError:
        return np.nan
