"""Whether a reply is traced to its source, and to the heads that fetch it: `python -m benchmarks.retrieval`.

Each context is six facts, and a question about one of them. The first 30 that the model answers rightly are reported,
and the others choose the heads.
"""

import re
from typing import Any

import numpy as np
import pandas as pd

import headwise as hw
from benchmarks.markdown import print_heading, table_line
from interp.report.words import percent, with_interval

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTEXTS = 30
SENTENCES = 6
HEADS = 10
RANDOM_SETS = 5
TOKENS = 32
PROMPT = "Read the text and answer the question briefly.\n\nText: {text}\n\nQuestion: {question}"

FACTS = [
    ("Marta keeps her bicycle in the cellar.", "Where does Marta keep her bicycle?", "cellar"),
    ("The ferry to the island leaves on Thursday.", "On which day does the ferry leave?", "Thursday"),
    ("Hugo painted his front door purple.", "What colour did Hugo paint his door?", "purple"),
    ("The museum was founded in 1874.", "When was the museum founded?", "1874"),
    ("Priya plays the trombone in a band.", "Which instrument does Priya play?", "trombone"),
    ("The baker's cat is called Pepper.", "What is the baker's cat called?", "Pepper"),
    ("Oskar moved to Lisbon last spring.", "Where did Oskar move to?", "Lisbon"),
    ("The old bridge is made of granite.", "What is the old bridge made of?", "granite"),
    ("Nadia works as a dentist.", "What is Nadia's job?", "dentist"),
    ("The hotel has 46 rooms.", "How many rooms does the hotel have?", "46"),
    ("Felix is allergic to walnuts.", "What is Felix allergic to?", "walnuts"),
    ("The festival takes place in October.", "In which month is the festival?", "October"),
    ("Ingrid is learning Japanese.", "Which language is Ingrid learning?", "Japanese"),
    ("The spare key is under the flowerpot.", "Where is the spare key?", "flowerpot"),
    ("Tomas grows cucumbers on his balcony.", "What does Tomas grow?", "cucumbers"),
    ("The school's mascot is an otter.", "What is the school's mascot?", "otter"),
    ("Leila's favourite sport is fencing.", "What is Leila's favourite sport?", "fencing"),
    ("The parcel was sent from Toronto.", "Where was the parcel sent from?", "Toronto"),
    ("Victor collects old maps.", "What does Victor collect?", "maps"),
    ("The captain of the team is Rosa.", "Who is the captain of the team?", "Rosa"),
    ("The soup is flavoured with ginger.", "What is the soup flavoured with?", "ginger"),
    ("Amara studies geology at university.", "What does Amara study?", "geology"),
    ("The night train stops at platform 9.", "At which platform does the night train stop?", "9"),
    ("Jonas lost his umbrella at the market.", "What did Jonas lose?", "umbrella"),
    ("The factory produces candles.", "What does the factory produce?", "candles"),
    ("Chloe is afraid of spiders.", "What is Chloe afraid of?", "spiders"),
    ("The library closes every Monday.", "On which day does the library close?", "Monday"),
    ("Emil drives a yellow van.", "What colour is Emil's van?", "yellow"),
    ("The lighthouse was built in 1902.", "When was the lighthouse built?", "1902"),
    ("Sofia was born in Nairobi.", "Where was Sofia born?", "Nairobi"),
    ("The farmer's horse is named Comet.", "What is the farmer's horse named?", "Comet"),
    ("The statue in the square is made of bronze.", "What is the statue made of?", "bronze"),
    ("Karim earns his living as a plumber.", "How does Karim earn his living?", "plumber"),
    ("The choir has 28 singers.", "How many singers does the choir have?", "28"),
    ("Greta ordered pancakes for lunch.", "What did Greta order for lunch?", "pancakes"),
    ("The wedding will be held in February.", "In which month is the wedding?", "February"),
    ("Mateo speaks Finnish at home.", "Which language does Mateo speak at home?", "Finnish"),
    ("The tickets are in the glovebox.", "Where are the tickets?", "glovebox"),
    ("Yuki bought a telescope yesterday.", "What did Yuki buy?", "telescope"),
    ("The village flag shows a fox.", "What does the village flag show?", "fox"),
    ("Daniel teaches chemistry.", "What does Daniel teach?", "chemistry"),
    ("The conference is in Vienna this year.", "Where is the conference this year?", "Vienna"),
    ("Olga knitted a scarf for her brother.", "What did Olga knit?", "scarf"),
    ("The owner of the cafe is Bruno.", "Who owns the cafe?", "Bruno"),
    ("The cake is filled with cherries.", "What is the cake filled with?", "cherries"),
    ("Samir broke his wrist on the ice.", "What did Samir break?", "wrist"),
    ("The ship is carrying timber.", "What is the ship carrying?", "timber"),
    ("Helena wrote a book about volcanoes.", "What is Helena's book about?", "volcanoes"),
]


def rows() -> list[dict[str, Any]]:
    """The fact takes each of the six places in turn, among five others that are drawn at random."""
    rng = np.random.default_rng(0)
    made = []
    for number, (fact, question, answer) in enumerate(FACTS):
        others = [sentence for sentence, _, _ in FACTS if sentence != fact]
        sentences = rng.choice(others, SENTENCES - 1, replace=False).tolist()
        sentences.insert(number % SENTENCES, fact)
        turn = {"role": "user", "content": PROMPT.format(text=" ".join(sentences), question=question)}
        made.append({"messages": [turn], "fact": fact, "question": question, "value": answer})
    return made


def value_in(text: str, row: dict[str, Any]) -> re.Match[str] | None:
    return re.search(rf"\b{row['value']}\b", text, re.IGNORECASE)


def is_right(text: str, row: dict[str, Any]) -> bool:
    return value_in(text, row) is not None


def needed_most(model: Any, chat: hw.Batch) -> dict[str, str]:
    """The first sentence, by each way of reading the explanation of one reply."""
    (row,) = chat.to_frame().to_dict("records")
    hidden = hw.explain(model, chat, screen=0).tokens
    assert hidden is not None
    texts = hidden.to_frame().set_index("component").text
    effects = hidden.per_token.pivot(index="index", columns="component", values="effect").rename(columns=texts)
    tokens = hidden.per_token.drop_duplicates("index").token
    value = value_in("".join(tokens), row)
    assert value is not None
    stops = tokens.str.len().cumsum().to_numpy()
    starts = stops - tokens.str.len().to_numpy()
    of_word = effects[(starts < value.end()) & (stops > value.start())].sum()
    of_reply = effects.sum()
    is_question = of_reply.index.str.contains(row["question"], regex=False)
    return {
        "The whole reply, among all sentences": of_reply.idxmax(),
        "The whole reply, among all but the question": of_reply[~is_question].idxmax(),
        "The word that answers, among all sentences": of_word.idxmax(),
    }


def sources(model: Any, chats: hw.Batch) -> None:
    """Every sentence of the conversation is hidden in turn: the system prompt, the instruction and the question too."""
    firsts = pd.DataFrame([needed_most(model, chats[row]) for row in range(len(chats))])
    facts = chats.to_frame().fact
    print_heading("Ranked by the effect on", "The fact is first")
    for name, sentences in firsts.items():
        count = sum(fact in sentence for fact, sentence in zip(facts, sentences, strict=True))
        print(table_line(name, f"{count} of {len(chats)}"), flush=True)


def removal(model: Any, choosing: hw.Batch, reported: hw.Batch) -> hw.Scores:
    looks = hw.attention(model, choosing, keys="value")
    top = looks.top(HEADS)
    others = [head for head in looks.to_frame().component if head not in top]
    rng = np.random.default_rng(0)
    sets = {f"The top {HEADS} heads": top}
    for number in range(1, RANDOM_SETS + 1):
        sets[f"{HEADS} random heads, set {number}"] = rng.choice(others, HEADS, replace=False).tolist()
    edits = {name: hw.Edit(heads, hw.Zero()) for name, heads in sets.items()}
    print(f"\nThe top heads, chosen on {len(choosing)} other contexts: {', '.join(top)}\n", flush=True)
    return hw.measure(model, reported, edits, metric=hw.Generated(is_right, TOKENS))


def print_losses(lost: hw.Scores) -> None:
    """A lead is how many more replies the top heads cost than a random set does, paired by context."""
    effects = lost.effects
    leads = effects.take([0] * len(effects.rows)).less(effects).table
    print_heading("Removed", "Right replies", "Lead of the top heads")
    for row, lead in zip(lost.to_frame().itertuples(), leads.itertuples(), strict=True):
        interval = with_interval(lead.effect, lead.low, lead.high, percent) if row.Index else ""
        print(table_line(row.component, percent(row.edited), interval))


def main() -> None:
    model = hw.load_pretrained(MODEL)
    chats = hw.read_prompts(rows(), model, generate=TOKENS)
    right = chats[[is_right(row["answer"], row) for row in chats.to_frame().to_dict("records")]]
    print(f"{len(right)} of {len(chats)} replies are right.", flush=True)
    sources(model, right[:CONTEXTS])
    print_losses(removal(model, right[CONTEXTS:], right[:CONTEXTS]))


if __name__ == "__main__":
    main()
