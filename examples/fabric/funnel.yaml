sends:
  - {pe: [1..N, 0], color: data, words: [10 * x, 10 * x + 1, <advance>]}
