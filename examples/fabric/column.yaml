sends:
  - {pe: [0, 0..2], color: data, words: [y], flip: true}
