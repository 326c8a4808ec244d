"""The filters in scripts other than Latin, the sample of what they drop, and what repair leaves alone."""

import inspect
import json
import random
from collections import Counter

import pytest

from pipeline.config.curation import CurateConfig
from preprocess.corpus.document import Document
from preprocess.curation import minhash
from preprocess.curation.curator import Curator
from preprocess.curation.dropped_sample import MOST_OF_A_REASON
from preprocess.curation.words import read_words
from tests.support import jsonl, make_texts, prepare_here

# Everyday words, and what the script writes between two.
SCRIPTS = {
    "thai": ("โรงเรียน ประเทศ อาหาร รัฐบาล หนังสือ ครอบครัว ตลาด สุขภาพ ธรรมชาติ ประชาชน เศรษฐกิจ ภาษา", ""),
    "lao": ("ໂຮງຮຽນ ປະເທດ ອາຫານ ລັດຖະບານ ຄອບຄົວ ຕະຫຼາດ ສຸຂະພາບ ທຳມະຊາດ ປະຊາຊົນ ເສດຖະກິດ ພາສາ", ""),
    "khmer": ("ប្រទេស អាហារ រដ្ឋាភិបាល សៀវភៅ គ្រួសារ ផ្សារ សុខភាព ធម្មជាតិ ប្រជាជន សេដ្ឋកិច្ច ភាសា", ""),
    "khmer with zero-width spaces": ("ទឹក ផ្ទះ ទៅ មក ញ៉ាំ បាយ គាត់ ខ្ញុំ ល្អ ធំ តូច", "\u200b"),
    "burmese": ("ကျောင်း နိုင်ငံ အစိုးရ စာအုပ် မိသားစု ဈေး ကျန်းမာ သဘာဝ ပြည်သူ စီးပွား ဘာသာ", ""),
    "japanese": ("コンピューター ありがとう インターネット レストラン おはよう 学校 テレビ ニュース 家族 アメリカ", ""),
    "chinese": ("学校 国家 政府 家庭 市场 健康 自然 人民 经济 语言 图书馆", ""),
    "tibetan": ("ཆུ མི ས རི ཁང ཟས ཡུལ ལམ མེ ཉི ཟླ", "་"),
    "hindi": ("विद्यालय देश भोजन सरकार किताब परिवार बाज़ार स्वास्थ्य प्रकृति लोग भाषा", " "),
    "sinhala": ("ශ්\u200dරී ප්\u200dරශ්නය ක්\u200dරමය විද්\u200dයාව රට පොත ගම මල ගස අම්මා", " "),
}


def reasons(text, **settings):
    counts = Counter()
    list(Curator(CurateConfig(**settings)).curate([Document("", text.encode())], counts, False))
    return set(+counts)


def prose(script, count, seed=0):
    words, gap = SCRIPTS[script]
    return random.Random(seed).choices(words.split(), k=count), gap


@pytest.mark.parametrize("script", SCRIPTS)
def test_the_filters_count_words_and_not_letters(script, tmp_path):
    words, gap = prose(script, 400)
    text, limits = gap.join(words), {"max_repetition": 0.1, "max_symbols": 0.01}
    assert len(read_words(text.encode())[0]) == pytest.approx(400, rel=0.2)  # A dictionary divides some compounds.
    assert reasons(text, **limits) == set()
    assert reasons(gap.join(words[:20] * 20), **limits) == {"repetition"}

    (exam := tmp_path / "exam.jsonl").write_bytes(jsonl([gap.join(words[100:130])]))
    assert reasons(text, exclude=str(exam)) == {"overlap"}
    assert reasons(gap.join(words[:108]), exclude=str(exam)) == set()

    other, edited = gap.join(prose(script, 400, seed=1)[0]), gap.join(words[:200] + words[205:])
    signatures = minhash.signatures_of([one.encode() for one in (text, other, edited)])
    apart, alike = minhash.similarity(signatures[[0, 0]], signatures[1:])
    assert apart < 0.05 and alike > 0.9


def test_a_mark_counts_as_what_it_is_on():
    assert reasons("love " + "❤\ufe0f" * 4, max_symbols=0.5) == {"symbols"}
    assert reasons("e\u0301te\u0301", max_symbols=0) == set()


def test_repair_changes_nothing_in_code_but_what_is_garbled():
    code = inspect.getsource(json.decoder) + "all:\r\n\techo 'é'  \r\n\x0c\n\xa0\xa0a\x0bb\n    name = 'caf%s'\n\n"
    curator = Curator(CurateConfig(repair_unicode=True))
    garbled = code.replace("caf%s", "\x1b[1;31mcafÃ©\x1b[0m")
    (repaired,) = curator.curate([Document("", garbled.encode())], Counter(), False)
    assert repaired.text.decode() == code.replace("caf%s", "café")


def test_a_bounded_sample_of_each_reason_is_kept_and_named(tmp_path, capsys):
    texts = [text for text in dict.fromkeys(make_texts(150)) if len(text) > 30]
    short, question = [f"No. {number}" for number in range(60)], " ".join(f"word{number}" for number in range(13))
    everything = [*texts, texts[0], question, "?! " * 2000, *short]
    (tmp_path / "text.jsonl").write_bytes(jsonl(everything))
    (tmp_path / "exam.jsonl").write_bytes(jsonl([question]))
    settings = {"corpus": tmp_path / "text.jsonl", "data__dir": tmp_path / "data", "curate__dedup": "exact"}
    settings |= {"curate__min_chars": 20, "curate__max_symbols": 0.5, "curate__exclude": tmp_path / "exam.jsonl"}
    first, again = (
        prepare_here("gpt2", output=tmp_path / name, **settings) / "logs/dropped-documents.jsonl" for name in "ab"
    )
    assert str(first) in capsys.readouterr().err and first.read_bytes() == again.read_bytes()
    entries = list(map(json.loads, first.read_text().splitlines()))
    expected = {"too_short": MOST_OF_A_REASON, "symbols": 1, "overlap": 1, "duplicate": 1}
    assert Counter(entry["reason"] for entry in entries) == expected
    for entry in entries:
        assert entry["text"] == everything[int(entry["id"].removeprefix("doc-"))][:2000]
