"""Which rows the splitter keeps together."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from city_tables import CITIES, COUNTRIES, PLAIN, cities
from hypothesis import given
from hypothesis import strategies as st

import headwise as hw
from interp.data.labels import Labels
from interp.data.splits import find_groups, split
from interp.models.text import TokenizerCodec


def texts(prompts, **columns):
    """Rows that differ in their tokens as they do in their text."""
    numbers = pd.factorize(np.array(prompts))[0]
    batch = replace(hw.Batch.from_tokens(numbers[:, None], 0), codec=TokenizerCodec(None, "decoder"))
    return batch.with_columns(clean=prompts, answer=[""] * len(prompts), **columns)


def same_groups(groups, values):
    return groups.numbers.tolist() == pd.factorize(np.asarray(values))[0].tolist()


@pytest.mark.parametrize("columns", [[], ["city"], ["country"], ["country", "city"]])
@pytest.mark.parametrize(
    "templates",
    [
        PLAIN,
        ["{country} is home to the city of {city}"],
        ["{city} lies in {country}", "You will find {city} in {country}", "{country} has a city called {city}"],
        [f"{{city}} verb{number} {{country}}" for number in range(12)],
        ["\u57ce\u5e02{city}\u4f4d\u4e8e{country}\u3002"],
    ],
    ids=["first", "last", "moving", "many templates", "no spaces"],
)
def test_the_sentences_about_one_city_are_found(templates, columns):
    table = cities(templates, countries=12 if len(templates) == 3 else 60)
    batch = texts(list(table.clean), **table[["truth", *columns]])
    groups = find_groups([batch], labels=Labels.of(batch, "truth"))
    assert same_groups(groups, table.city)
    assert groups.column == ("city" if "city" in columns else None)
    assert groups.summary()["grouped_by"][0].startswith("the column city" if "city" in columns else "the entity")


def test_two_kinds_of_entity_do_not_chain_the_rows():
    """Each country is true of one city and false of the next, so together they would link all the rows."""
    prompts = [f"{city} is in {COUNTRIES[n - step]}" for n, city in enumerate(CITIES) for step in (0, 1)]
    assert same_groups(find_groups([texts(prompts)]), np.repeat(CITIES, 2))


def test_an_entity_that_cuts_across_the_templates_does_not_chain_them():
    prompts = [f"{city} is in {COUNTRIES[(n + step) % 7]}" for n, city in enumerate(CITIES) for step in (0, 1)]
    template = np.arange(300) // 30 * 100 + (np.arange(300) % 30 + 1) // 2
    assert same_groups(find_groups([texts(prompts, template=template)]), template)


def test_an_entity_that_is_the_label_groups_nothing():
    table = cities().drop_duplicates("city")
    batch = texts(list(table.clean), country=table.country)
    assert find_groups([batch], labels=Labels.of(batch, "country")).count == 150


def test_a_named_column_overrides_what_would_be_found():
    table = cities()
    groups = find_groups([texts(list(table.clean), block=np.arange(300) // 10)], "Block")
    assert same_groups(groups, np.arange(300) // 10) and groups.column == "block"


def test_random_slots_are_no_entities(family):
    data = hw.load_dataset("ioi", family("gpt2").model, examples=200)
    assert find_groups([data]).count == 200


def test_a_pair_stays_with_its_reverse(family, ioi_file):
    groups = find_groups([hw.read_prompts(ioi_file, family("gpt2").model)])
    assert same_groups(groups, np.arange(8) // 2)
    assert groups.summary() == {"group": None, "grouped_by": ["being a pair and its reverse"], "groups": 4}


def pairs(clean, corrupt):
    return hw.Batch.from_tokens([[n] for n in clean], 0, corrupt=[[n] for n in corrupt])


def test_shared_prompts_count_unless_they_glue_the_rows_together():
    assert same_groups(find_groups([pairs(range(6), [1, 9, 8, 8, 7, 6])]), [0, 0, 1, 1, 2, 3])
    assert find_groups([pairs(range(12), [99] * 12)]).count == 12
    assert find_groups([pairs(range(12), np.roll(range(12), 1))]).count == 12


def test_a_template_column_counts_unless_nothing_could_be_held_out():
    batch = pairs(range(12), range(20, 32)).with_columns(y=[0] * 6 + [1] * 6)
    assert find_groups([batch.with_columns(template=["a", "b", "c"] * 4)]).count == 3
    assert find_groups([batch.with_columns(template=["a"] * 12)]).count == 12
    by_class = batch.with_columns(template=batch.columns.y)
    assert find_groups([by_class], labels=Labels.of(by_class, "y")).count == 12
    with pytest.raises(hw.InputError, match=r"none can be held out.*the column template"):
        split(batch.with_columns(template=["a"] * 12), 0, group="template")


def test_related_rows_leave_the_validation_data_first():
    data = pairs(range(10), range(20, 30))
    rows = split(data, 0, validation=pairs([0, 21, 50, 51, 52], [40, 1, 60, 61, 62]))
    assert rows.choosing.prompts[:, 0].tolist() == [50, 51, 52] and len(rows.reporting) == 10
    assert rows.summary()["related_left_out"] == 2 and not rows.warnings


def test_validation_data_that_are_the_data_give_its_halves():
    data = pairs(range(10), range(20, 30))
    given, halves = split(data, 3, validation=data), split(data, 3)
    assert given.reporting.prompts.tolist() == halves.reporting.prompts.tolist()
    assert "5 of the 10 examples are measured" in given.warnings[0]


def test_a_city_of_the_data_leaves_the_validation_data():
    table = cities(shuffle=False)
    batch = texts(list(table.clean), city=table.city)
    rows = split(batch[np.r_[:150, 150:180:2]], 0, validation=batch[np.r_[151:180:2, 180:300]])
    assert len(rows.reporting) == 165 and set(rows.choosing.columns.city) == set(CITIES[90:])


ROWS = st.lists(st.tuples(st.integers(0, 25), st.integers(0, 25)), min_size=2, max_size=30)


@given(ROWS, st.none() | ROWS, st.integers(0, 9))
def test_no_prompt_or_reversed_pair_is_ever_on_both_sides(data, validation, seed):
    data = [*data, (30, 31)]
    other = None if validation is None else pairs(*zip(*validation, strict=True))
    rows = split(pairs(*zip(*data, strict=True)), seed, validation=other)
    choosing, reporting = (
        set(zip(side.prompts[:, 0].tolist(), side.corrupt[:, 0].tolist(), strict=True))
        for side in (rows.choosing, rows.reporting)
    )
    assert choosing and reporting
    assert not {clean for clean, _ in choosing} & {clean for clean, _ in reporting}
    assert not {pair[::-1] for pair in choosing} & reporting
    assert len(rows.choosing) + len(rows.reporting) + rows.left_out == len(data) + len(validation or ())
