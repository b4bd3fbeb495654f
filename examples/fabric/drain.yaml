sends:
  - {pe: [1..3, 0], color: data, words: [10 * x, 10 * x + 1], flip: true}
