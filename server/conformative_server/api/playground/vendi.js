// The n-gram Vendi score, as `conformative score` defines it but with a simpler word splitter.

const ORDERS = [1, 2, 3, 4];
const WORD = /[\p{L}\p{N}]+?(?=n't\b)|n't\b|'(?:s|m|d|ll|re|ve)\b|[\p{L}\p{N}]+(?:-[\p{L}\p{N}]+)*|\S/gu;

export function vendi(texts) {
  const words = texts.map((text) => text.match(WORD) ?? []);
  const kernel = texts.map(() => texts.map(() => 0));
  for (const n of ORDERS) {
    const counts = words.map((tokens) => countNgrams(tokens, n));
    counts.forEach((a, i) => counts.forEach((b, j) => (kernel[i][j] += cosine(a, b))));
  }
  const weights = eigenvalues(kernel).map((value) => value / ORDERS.length / texts.length);
  return Math.exp(-sum(weights.filter((w) => w > 0).map((w) => w * Math.log(w))));
}

const sum = (values) => values.reduce((total, value) => total + value, 0);
const dot = (a, b) => sum([...a].map(([ngram, count]) => count * (b.get(ngram) ?? 0)));
const cosine = (a, b) => dot(a, b) / Math.sqrt(dot(a, a) * dot(b, b));

// A text shorter than `n` counts as one n-gram.
function countNgrams(tokens, n) {
  const counts = new Map();
  for (let start = 0; start <= Math.max(0, tokens.length - n); start++) {
    const ngram = tokens.slice(start, start + n).join(" ");
    counts.set(ngram, (counts.get(ngram) ?? 0) + 1);
  }
  return counts;
}

// Jacobi's method, which diagonalises the symmetric matrix `m` in place.
function eigenvalues(m) {
  for (let sweep = 0; sweep < 12; sweep++) {
    for (let p = 0; p < m.length; p++) {
      for (let q = p + 1; q < m.length; q++) {
        if (!m[p][q]) continue;
        const angle = Math.atan((2 * m[p][q]) / (m[q][q] - m[p][p])) / 2;
        const [cos, sin] = [Math.cos(angle), Math.sin(angle)];
        const rotate = (x, y) => [cos * x - sin * y, sin * x + cos * y];
        for (const row of m) [row[p], row[q]] = rotate(row[p], row[q]);
        for (const k of m.keys()) [m[p][k], m[q][k]] = rotate(m[p][k], m[q][k]);
      }
    }
  }
  return m.map((row, i) => row[i]);
}
