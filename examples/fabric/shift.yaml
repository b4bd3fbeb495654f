sends:
  - {pe: all, color: s, words: [10 * y + i], repeat: 2}
