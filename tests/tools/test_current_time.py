import calendar
import time
from datetime import datetime, timedelta

import pytest

from gateway import ToolContext, ToolError
from gateway.tools.current_time import current_time

pytestmark = pytest.mark.anyio


async def ask(**arguments):
    return (await current_time.run(arguments, ToolContext())).data


async def test_it_tells_the_time_in_utc_by_default():
    before = int(time.time())
    answer = await ask()
    moment = datetime.fromisoformat(answer["datetime"])

    assert before <= moment.timestamp() == answer["unix"] <= time.time()
    assert (answer["timezone"], answer["weekday"]) == ("UTC", calendar.day_name[moment.weekday()])


@pytest.mark.parametrize(
    ("typed", "zone", "hours"),
    [
        ("Asia/Shanghai", "Asia/Shanghai", 8),
        (" asia/tokyo ", "Asia/Tokyo", 9),
        ("hong kong", "Asia/Hong_Kong", 8),
        ("GMT+8", "UTC+08:00", 8),
        ("-03:30", "UTC-03:30", -3.5),
        ("+0545", "UTC+05:45", 5.75),
        ("", "UTC", 0),
    ],
)
async def test_a_zone_is_understood_as_people_type_it(typed, zone, hours):
    answer = await ask(timezone=typed)

    assert answer["timezone"].lower() == zone.lower()
    assert datetime.fromisoformat(answer["datetime"]).utcoffset() == timedelta(hours=hours)


async def test_a_misspelt_zone_gets_a_suggestion():
    with pytest.raises(ToolError, match="Did you mean Europe/London"):
        await ask(timezone="Europe/Londn")


@pytest.mark.parametrize(
    "zone", ["Mars/Olympus", "Asia", "../UTC", "UTC+99", "a\0", pytest.param("x" * 9999, id="long")]
)
async def test_an_unknown_zone_is_refused(zone):
    with pytest.raises(ToolError, match="Unknown time zone"):
        await ask(timezone=zone)


def test_it_is_neither_cached_nor_a_side_effect():
    assert (current_time.cache, current_time.side_effects) == (False, False)
