// Which samples reuse one another's wording. The rule is simple so that a reader can check it.
// The evaluation's `near_duplicates` asks for most of the wording, which few stories share.

export const PHRASE_WORDS = 4; // Unrelated texts often share three, such as "one of the".
export const OPENING_WORDS = 40; // Given enough words, any two texts share a phrase.

const segmenter = new Intl.Segmenter(undefined, { granularity: "word" }); // also without spaces

function words(text) {
  return [...segmenter.segment(text)].filter((word) => word.isWordLike);
}

function phrase(words) {
  const last = words.at(-1);
  const key = words.map((word) => word.segment.toLowerCase()).join(" ");
  return { key, start: words[0].index, end: last.index + last.segment.length };
}

function phrases(words) {
  return words.slice(PHRASE_WORDS - 1).map((_, i) => phrase(words.slice(i, i + PHRASE_WORDS)));
}

// For each text, `like` is the first earlier text that shares a phrase with it, or else -1, and
// `spans` are the [start, end) of what it shares with any other. The prompt's phrases don't count.
export function compare(texts, prompt) {
  const dictated = new Set(phrases(words(prompt)).map(({ key }) => key));
  const held = texts.map((text) => {
    const opening = words(text).slice(0, OPENING_WORDS);
    // The whole counts too, so that a repeat is found even if it is short or echoes the prompt.
    const whole = opening.length ? phrase(opening) : { key: text.trim(), start: 0, end: text.length };
    return [whole, ...phrases(opening).filter(({ key }) => !dictated.has(key))];
  });
  const keys = held.map((own) => new Set(own.map(({ key }) => key)));
  return held.map((own, i) => ({
    like: keys.slice(0, i).findIndex((other) => !other.isDisjointFrom(keys[i])),
    spans: merged(own.filter(({ key }) => keys.some((other, j) => j !== i && other.has(key)))),
  }));
}

// The phrases come in the order of their starts.
function merged(phrases) {
  const spans = [];
  for (const { start, end } of phrases) {
    const last = spans.at(-1);
    if (last && start <= last[1]) last[1] = Math.max(last[1], end);
    else spans.push([start, end]);
  }
  return spans;
}
