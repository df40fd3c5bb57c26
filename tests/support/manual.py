"""Reads the code samples of the manual, and turns them into programs.

Every `python` and `cpp` block is a sample, and so are the lines of `sh` blocks that call propfan or g++. Comments just
before a block change how it runs:

    <!-- not run: REASON -->
    <!-- needs: NAME -->    "gpu", or a list of packages as `python_with` takes it
    <!-- given: CODE -->    hidden code in the block's language, which runs first
"""

import re
from dataclasses import dataclass

from support.paths import ROOT

BLOCK = re.compile(r"^((?:<!--(?:(?!-->).)*-->\n+)*)```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
COMMAND = re.compile(r"(?:\w+=\S+ )*(?:propfan|build/bin/propfan|g\+\+) ")

PYTHON_START = """
import subprocess
import numpy as np
import propfan
ids, mask = (np.load("in.npz")[name] for name in ("input_ids", "attention_mask"))
image = np.load("inputs.npz")["image"]
pictures, samples = [image], [{"image": image}]
"""

CPP_SAMPLE = """
void sample_{number}() {{
  propfan::BuildOptions options;
  auto engine = propfan::Engine::load("bert.engine");
  auto context = engine.make_context();
  std::vector<std::int64_t> ones(3, 1);
  const propfan::TensorView ids{{ones.data(), propfan::DataType::int64, {{1, 3}}}}, mask = ids;
  const propfan::Bindings inputs = {{{{"input_ids", ids}}, {{"attention_mask", mask}}}};
  {{
{sample.given}
    {{
#line {sample.line} "{sample.page}"
{body}
    }}
  }}
}}
"""


@dataclass(frozen=True)
class Sample:
    page: str
    line: int
    language: str
    code: str
    given: str
    needs: str


def read_samples(page):
    text = (ROOT / page).read_text()
    for block in BLOCK.finditer(text):
        comments, language, code = block.groups()
        marks = dict(re.findall(r"<!-- ([\w ]+):\s(.*?)\s*-->", comments, re.DOTALL))
        assert set(marks) <= {"not run", "needs", "given"}, f"{page}: unknown marks in {list(marks)}"
        if language == "sh":
            code = "\n".join(filter(COMMAND.match, code.replace("\\\n", "").splitlines()))
        if language in ("python", "cpp", "sh") and code and "not run" not in marks:
            line = text.count("\n", 0, block.start(3)) + 1
            yield Sample(page, line, language, code, marks.get("given", ""), marks.get("needs", ""))


def script(samples):
    """One Python program for a page's Python and shell samples, whose errors point into the page."""
    lines = [PYTHON_START]
    for sample in samples:
        if sample.language == "sh":
            lines.append(f"subprocess.run(['bash', '-exc', {sample.given + '\n' + sample.code!r}], check=True)")
        else:
            placed = "\n" * (sample.line - 1) + sample.code
            lines += [sample.given, f"exec(compile({placed!r}, {str(ROOT / sample.page)!r}, 'exec'))"]
    return "\n".join(lines)


def cpp_program(samples):
    """One program, since compiling is the slow part. Its argument is the index of the sample to run."""
    parts = ["#include <propfan/propfan.h>\n#include <string>\n#include <vector>\n"]
    include = re.compile(r"^#include .*$", re.MULTILINE)
    for number, sample in enumerate(samples):
        parts += include.findall(sample.code)
        parts.append(CPP_SAMPLE.format(number=number, sample=sample, body=include.sub("", sample.code)))
    names = ", ".join(f"sample_{number}" for number in range(len(samples)))
    parts.append(f"int main(int, char** words) {{ std::vector{{{names}}}.at(std::stoul(words[1]))(); }}\n")
    return "\n".join(parts)
