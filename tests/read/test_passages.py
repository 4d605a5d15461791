"""What counts as a quote."""

import random
import re
import unicodedata
from itertools import accumulate

import pytest

from tuning_data.read.passages import Passages, have_passages
from tuning_data.read.words import Words

LONG = "Janet's ducks lay 16 eggs a day, and she sells the well-known remainder at the café for $1,000 each morning."
SHORT = "When does the first ferry leave the harbour?"
CHINESE = "小明有五个苹果，他给了小红两个，又从商店买了三个，现在他一共有多少个苹果？"
JAPANESE = "日本で一番高い山は何という名前ですか"
THAI = "ภูเขาที่สูงที่สุดในประเทศไทยมีชื่อว่าอะไรและอยู่ที่จังหวัดไหน"
TURKISH = "Işık hızı boşlukta saniyede yaklaşık kaç kilometre olarak ölçülür İzmir"
KNOWN = [LONG, SHORT, CHINESE, JAPANESE, THAI, TURKISH, "10:00", "It is open from 10:00 to 11:30.", "1 2 3 4 5 6 7 8"]
KNOWN += ["", "ありがとうございました", "どうぞよろしくお願いいたします", "请回答下面的问题", "ขอบคุณมากครับ"]


def words(first, stop):
    return " ".join(LONG.split()[first:stop])


@pytest.mark.parametrize(
    ("text", "quoted"),
    [
        (f"Solve this:{words(2, 15)}...thanks", LONG),
        (words(0, 13).upper().replace("'", "’").replace(" ", " \n"), LONG),
        (re.sub(r"[^\w ]", "", words(0, 13)), LONG),
        (re.sub(r"\W", "_", words(6, 19)), LONG),
        (unicodedata.normalize("NFD", words(6, 19)).replace("mainder", "main\u00adder").replace("f", "ｆ"), LONG),
        (f"«{SHORT.replace('fi', 'ﬁ')}» she asked", SHORT),
        (f"问题是{CHINESE[3:26].replace('，', ', ')}吧", CHINESE),
        (f"質問：{JAPANESE}。", JAPANESE),
        (f"คำถาม{THAI}ครับ", THAI),
        (TURKISH.replace("I", "ı").replace("İ", "i"), TURKISH),
        (words(2, 13), None),
        (words(2, 14).replace("-", " "), LONG),
        (words(0, 19).replace("sells", "buys"), None),
        (SHORT[:-2], None),
        (SHORT.replace("harbour", "harbours"), None),
        (CHINESE[3:20], None),
        (f"Call 12345678. {' '.join(KNOWN[6:8] + KNOWN[9:])} \ud83d", None),
    ],
)
def test_a_quote_is_found_however_it_is_written_and_less_is_not(text, quoted):
    quotes = Passages(*Words.weighed(KNOWN)).quotes_in(["", words(0, 7), text, words(7, 14)])
    assert {at: KNOWN[quote.known_text] for at, quote in quotes.items()} == ({2: quoted} if quoted else {})


@pytest.mark.parametrize(
    "question",
    [
        "วันนี้ฉันจะไปซื้อข้าวที่ตลาดกับแม่",
        "日本で一番高い山は何ですか？",
        "He left—she stayed—who paid the final bill?",
        "Which well-known twentieth-century author wrote this novel?",
        "ሀሁ፡ለሉ፡መሙ፡ረሩ፡ሰሱ፡ቀቁ፡በቡ፡ተቱ",
    ],
)
def test_a_question_of_about_eight_words_is_found_however_they_are_parted(question):
    assert list(Passages(*Words.weighed([question])).quotes_in([question[:-4], f"Q\u200b{question} A"])) == [1]


def test_of_texts_with_one_preamble_the_one_that_is_quoted_is_named():
    known = [f"{LONG} How many stones are there in all of the rivers of country {number}?" for number in range(50)]
    assert Passages(*Words.weighed(known)).quotes_in([known[31], LONG]) == {
        0: (31, "how many stones are there in all of the rivers of country 31"),
        1: (0, "janets ducks lay 16 eggs a day and she sells the well known"),
    }


def naive_passages(text):
    """Weights are in quarters of a word."""
    weighed = [
        (re.sub(r"\W", "", word), 3 if word in "山川" else 4) for word in re.findall(r"[山川]|[^山川\s-]+", text)
    ]
    weighed = [(word.lower(), weight) for word, weight in weighed if word]
    for first in range(len(weighed)):
        totals = list(accumulate(weight for _, weight in weighed[first:]))
        count = next((at + 1 for at, total in enumerate(totals) if total >= 13 * 4), None)
        if count or (first == 0 and totals[-1] >= 8 * 4):
            yield "".join(word for word, _ in weighed[first:][:count])


def naive_spans(text):
    found = re.findall(r"[山川]|[^山川\W]+", text.lower())
    return {"".join(found[first:stop]) for first in range(len(found)) for stop in range(first + 5, len(found) + 1)}


@pytest.mark.parametrize("seed", range(12))
def test_it_finds_what_a_naive_search_does(seed):
    rng = random.Random(seed)
    vocabulary = rng.sample(
        ["a", "b", "ab", "7", "x-y", "Ж", "山", "川", "?", "river", "unbelievably" * 3], 2 + seed % 8
    )

    def text(most):
        return rng.choices(vocabulary, k=rng.randint(0, most))

    def near_quote():
        source = rng.choice(known).split()
        tokens = [*text(3), *source[rng.randint(0, 1) :][: rng.randint(7, 22)], *text(3)]
        return "".join(
            rng.choice([str.upper, str])(token) + rng.choice([" "] * 5 + [", ", "/", ""]) for token in tokens
        )

    known = [" ".join(text(24)) for _ in range(30)]
    texts, passages = [near_quote() for _ in range(150)], [set(naive_passages(each)) for each in known]
    quotes, spans = Passages(*Words.weighed(known)).quotes_in(texts), list(map(naive_spans, texts))
    expected = {at for at, own in enumerate(spans) if any(own & each for each in passages)}
    assert have_passages(*Words.weighed(known)).tolist() == list(map(bool, passages))
    assert quotes.keys() == expected and 0 < len(expected) < len(texts)
    assert all(quote.words.replace(" ", "") in passages[quote.known_text] & spans[at] for at, quote in quotes.items())
