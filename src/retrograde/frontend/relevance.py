"""The part of a source's text that can bear on one function, whichever way each `#if` goes.

Reading a source again for each GPU takes seconds, and most tests of `__CUDA_ARCH__` are in code that the function never
reaches. So macros, classes and free functions are followed by name. All else is taken to matter, as is what is unclear.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator

from retrograde.frontend.clang.expansion import DEFINITION, without_comments

_ALWAYS = ""  # the name of what matters to every function
_TOKEN = re.compile(r"^[ \t]*#[ \t]*(\w*)(?:\\\n|.)*|[{};]", re.MULTILINE)
_OPENS_A_SCOPE = re.compile(r"\b(?:namespace\b[\w\s:]*|extern\s*)$")
_FUNCTION = re.compile(r"[^=]*[\w*&][\s*&]+(?!__)(\w+)\s*\(\)[\s\w()]*")
_CLASS = re.compile(r"\s*(?:template\s+)?(?:struct|class)\s+(\w+)\s*(?::[^:][\s\S]*)?")
_SEMICOLON = re.compile(r"\s*;")
_CALLED_UNNAMED = re.compile(r"\b(?:operator|struct|union|enum|typedef|begin|end|get)\b|_pullback|_pushforward")
_INNERMOST = re.compile(r"\([^()]*\)|<[^<>()]*>")
_NEVER_RETURNS = re.compile(r"\bnoreturn\b[\w\s\])]*?\bvoid\s+(\w+)")
_PASTED = re.compile(r"(\w+)(?=\s*##)|##\s*(\w+)")
_NUMBER = re.compile(r"[1-9]\d*|0")


class Relevance:
    def __init__(self, texts: Iterable[str]) -> None:
        code = [without_comments(text, keep_literals=False) for text in texts]
        self.macros: dict[str, set[str]] = defaultdict(set)
        for name, _, body in (found for text in code for found in DEFINITION.findall(text)):
            self.macros[name].add(body.replace("\\\n", " ").strip())
        self.macros.pop("__CUDA_ARCH__", None)  # as a port to another maker's GPUs defines it
        self.pieces: dict[str, list[str]] = defaultdict(list)
        for text in code:
            for name, piece in self._cut(text) or [(_ALWAYS, text)]:
                self.pieces[name].append(piece)

    def text_for(self, function: str) -> str:
        """With the macros that stand for a number, or for `__CUDA_ARCH__`, replaced by that."""
        reached, pending, pieces = set[str](), {_ALWAYS, *re.findall(r"\w+", function)}, list[str]()
        while pending:
            reached |= pending
            text = "\n".join(piece for name in sorted(pending) for piece in self.pieces.get(name, ()))
            pieces.append(text)
            pending = (set(re.findall(r"\w+", text)) | set(self._pasted_in(text))) - reached
        text = "\n".join([*pieces, ""])
        for name in "printf", *_NEVER_RETURNS.findall(text):  # what a message says of the GPU changes no result
            text = re.sub(rf"\b{name}\s*\((?:[^()]|\([^()]*\))*\)", name, text)
        return re.sub(r"\w+", lambda word: self._stands_for(word[0]), text)

    def _stands_for(self, name: str) -> str:
        bodies = self.macros.get(name, set())
        others = {body for body in bodies if not _NUMBER.fullmatch(body)}
        if others == {"__CUDA_ARCH__"}:
            return others.pop()
        return next(iter(bodies)) if len(bodies) == 1 and not others else name

    def _pasted_in(self, text: str) -> Iterator[str]:
        pasted = _PASTED.findall(text) if "##" in text else []
        starts, ends = ({pair[side] for pair in pasted} - {""} for side in (0, 1))
        return (name for name in self.pieces if name.startswith(tuple(starts)) or name.endswith(tuple(ends)))

    def _cut(self, text: str) -> list[tuple[str, str]]:
        """Each macro and declaration by its name, with the tests round it. Nothing if the braces do not pair up."""
        pieces: list[tuple[str, str]] = []
        tests: list[str] = []  # for each open `#if`, it and its `#elif`s so far
        code, head, around, done, depth, scopes = "", "", "", 0, 0, 0
        for token in _TOKEN.finditer(text):
            between, done = text[done : token.start()], token.end()
            code += between
            if between.strip() or token[1] is None:
                around += "".join(test for test in tests if test not in around)
            if (directive := token[1]) is not None:
                line = token[0].replace("\\\n", " ") + "\n"
                if directive.startswith("if"):
                    tests.append(line)
                elif directive.startswith("elif") and tests:
                    tests[-1] += line
                elif directive == "endif":
                    del tests[-1:]
                elif directive in ("define", "undef"):
                    pieces += self._macro(line, tests)
                elif directive == "pragma" and depth:
                    code += f"\n{line}{''.join(tests)}"
                elif directive != "else":
                    pieces.append((_ALWAYS, "".join(tests) + line))
                continue
            head = head if depth else code
            if token[0] == "{" and not depth and _OPENS_A_SCOPE.search(head):
                scopes += 1
            elif token[0] == "}" and not depth:
                scopes -= 1
            elif token[0] != ";":
                depth += 1 if token[0] == "{" else -1
            code += token[0]
            if not depth:
                is_closed = token[0] == "}" and bool(_SEMICOLON.match(text, done))
                pieces.append((self._declared_by(head, is_closed), around + code))
                code = around = ""
        return [] if depth or scopes else [*pieces, (_ALWAYS, around + code + text[done:])]

    def _macro(self, line: str, tests: list[str]) -> list[tuple[str, str]]:
        words = re.match(r"\W*\w+\s+(\w+)(.*)", line)
        if not words:
            return []
        is_replaced = self._stands_for(words[1]) != words[1]
        return [(words[1], "".join(tests) + ("" if is_replaced else words[2]))]

    def _declared_by(self, head: str, is_closed: bool) -> str:
        """`head` is a declaration up to its body or its end. It `is_closed` if a semicolon follows its body."""
        count = 1
        while count:
            head, count = _INNERMOST.subn(lambda match: "\0" if match[0][0] == "(" else " ", head)
        head = head.replace("\0", "()")
        found = _CLASS.fullmatch(head) if is_closed else None
        if not found and "(" in head and not _CALLED_UNNAMED.search(head):
            found = _FUNCTION.fullmatch(head)
        return found[1] if found and found[1] not in self.macros else _ALWAYS
