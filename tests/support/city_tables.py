"""Tables of true and false sentences about invented cities."""

import numpy as np
import pandas as pd

SYLLABLES = ["ka", "lo", "mi", "ru", "se", "ta", "vo", "ne"]
WORDS = [(a + b + c).title() for a in SYLLABLES for b in SYLLABLES for c in SYLLABLES]
CITIES = [("San " if n % 25 == 0 else "St. " if n % 31 == 0 else "") + word for n, word in enumerate(WORDS[:150])]
COUNTRIES = [("South " if n % 9 == 0 else "") + word for n, word in enumerate(WORDS[200:350])]
PLAIN = ["The city of {city} is in {country}."]


def cities(templates=PLAIN, countries=60, shuffle=True):
    """One true and one false sentence for each city. Some countries have many cities, and others one."""
    rng = np.random.default_rng(0)
    weights = 1 / np.arange(1, countries + 1)
    rows = []
    for city in CITIES:
        for truth, country in enumerate(rng.choice(COUNTRIES[:countries], 2, False, weights / weights.sum())):
            text = rng.choice(templates).format(city=city, country=country)
            rows.append({"clean": text, "city": city, "country": str(country), "truth": truth})
    table = pd.DataFrame(rows)
    return table.sample(frac=1, random_state=0, ignore_index=True) if shuffle else table
