import duckdb
import pytest

from gateway.tools.data_analysis.stability import is_stable


@pytest.mark.slow
def test_a_query_that_draws_lots_runs_again_and_another_comes_from_the_cache(serve):
    gateway = serve()
    gateway.call_tool("file_write", {"path": "a.csv", "content": "n\n1\n"}, session="s1")

    def twice(sql):
        return [gateway.call_tool("data_analysis", {"path": "a.csv", "sql": sql}, session="s1") for _ in range(2)]

    first, second = twice("SELECT random()")

    assert first["result"]["data"] != second["result"]["data"]
    assert gateway.api("GET", "/api/cache")["size"] == 0
    assert [each["metadata"]["cached"] for each in twice("SELECT sum(n) FROM data")] == [False, True]


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT NOW ()",
        'SELECT main."random"()',
        "SELECT random /* lots */ ()",
        "FROM data WHERE due < current_date",
        "SELECT localtimestamp",
        "SELECT born.age() FROM data",
        "FROM data USING SAMPLE 5",
        "FROM data TABLESAMPLE 10%",
        "SELECT reservoir_quantile(n, 0.5) FROM data",
        "FROM query('SELECT ran' || 'dom()')",
        "PIVOT data ON region USING max(today() - due)",
    ],
)
def test_the_clock_and_chance_are_unstable(sql):
    assert not is_stable(sql)


def test_dates_and_columns_named_like_functions_are_stable():
    assert is_stable("SELECT year(day), date_trunc('month', day + 1), avg(age), average(now) FROM data GROUP BY ALL")


def test_whatever_duckdb_has_as_volatile_or_reading_the_clock_is_unstable():
    found = duckdb.connect().sql("""
        SELECT function_name, macro_definition,
            stability = 'VOLATILE' OR (stability = 'CONSISTENT_WITHIN_QUERY' AND parameters = [])
        FROM duckdb_functions()
    """)
    functions = found.fetchall()
    marked = {name for name, _, is_marked in functions if is_marked}
    words = [f"{name}(" for name in marked - {"error"}] + ["current_timestamp", "current_date"]
    macros = {name for name, definition, _ in functions if any(word in (definition or "") for word in words)}

    assert {"random", "now", "ago"} <= marked | macros
    assert [name for name in marked | macros if is_stable(f"SELECT {name}()")] == []
