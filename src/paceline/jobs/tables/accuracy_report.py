"""The part of `paceline decide`'s report that helps to mend a question."""

from collections.abc import Iterator, Mapping

from paceline.jobs.tables.accuracy import Figure, Score

_MATRIX_ANSWERS = 10  # with more, a matrix is wider than a terminal, and mostly zeros
_LISTED = 10
_NAME_CHARACTERS = 16
_LOPSIDED_SHARE = 0.85
_LOPSIDED_ROWS = 10  # fewer may well all have one answer


def accuracy_lines(scores: Mapping[str, Score], columns: Mapping[str, str]) -> Iterator[str]:
    """`columns` are where the true answers came from, by question."""
    for name, score in scores.items():
        if score.confusion:
            against = f"column {columns[name]!r}" if name in columns else "the expected answers"
            yes = f", {score.rows['yes']:,} of them yes" if score.type == "noul" else ""
            yield f"\n{name!r} against {against}: {score.confusion.total():,} rows{yes}"
            yield from _figures(score)
            yield from _confusion(score)
        else:
            counts = [f"{_short(one)} {n:,}" for one, n in score.said.most_common() if n]
            more = ", …" if counts[_LISTED:] else ""
            yield f"\n{name!r}: {', '.join(counts[:_LISTED])}{more}"
        yield from _warning(score)
    if any(score.confusion for score in scores.values()):
        yield "\n± is one standard error; on more such rows, a figure may well move by two."


def _figures(score: Score) -> Iterator[str]:
    threshold = " at threshold 0.5" if score.type == "noul" else ""
    yield f"  accuracy           {_percent(score.accuracy())}"
    if balanced := score.balanced_accuracy():
        yield f"  balanced accuracy  {_percent(balanced)}{threshold}"
    else:
        yield "  no balanced accuracy, which needs rows with at least two different true answers"
    if ranking := score.ranking():
        yield f"  AUC                {ranking.auc.value:.3f} ± {ranking.auc.error:.3f}"
        yield (
            f"  best threshold     {ranking.best_threshold:.6g}, with a balanced accuracy of "
            f"{_percent(ranking.best_balanced_accuracy)} on these same rows"
        )
    if distance := score.distance():
        yield f"  mean distance      {distance.value:.2f} ± {distance.error:.2f} levels"
    if correlation := score.correlation():
        yield f"  correlation        {correlation.value:.2f} ± {correlation.error:.2f}"


def _confusion(score: Score) -> Iterator[str]:
    if len(score.said) > _MATRIX_ANSWERS:
        mistakes = [(*pair, n) for pair, n in score.confusion.most_common() if pair[0] != pair[1]]
        for truth, said, rows in mistakes[:_LISTED]:
            yield f"  {rows:>7,} of {_short(truth)} taken for {_short(said)}"
        return
    table = [["true \\ answered", *map(_short, score.said)]]
    for truth in score.said:
        table.append([_short(truth), *(f"{score.confusion[truth, one]:,}" for one in score.said)])
    first, *widths = (max(map(len, column)) for column in zip(*table, strict=True))
    for name, *cells in table:
        yield "  " + "  ".join([name.ljust(first), *map(str.rjust, cells, widths)])


def _warning(score: Score) -> Iterator[str]:
    [(answer, count)], rows = score.said.most_common(1), score.said.total()
    if rows < _LOPSIDED_ROWS or count < _LOPSIDED_SHARE * rows:
        return
    if score.confusion and score.rows[answer] >= _LOPSIDED_SHARE * score.confusion.total():
        return  # so do the true answers
    yield (
        f"  Warning: {count:,} of {rows:,} rows got the answer {_short(answer)!r}. Unless that is "
        "expected, reword the question, describe its answers, or try a larger model."
    )


def _percent(figure: Figure) -> str:
    return f"{figure.value:.1%} ± {100 * figure.error:.1f}"


def _short(answer: str) -> str:
    """An answer's name is the user's text, and must not drive the terminal."""
    text = "".join(one if one.isprintable() else " " for one in answer)
    return text if len(text) <= _NAME_CHARACTERS else text[: _NAME_CHARACTERS - 1] + "…"
