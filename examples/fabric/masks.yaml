sends:
  - {pe: [3, all], color: rows, words: [100 + y]}
  - {pe: [2, 1], color: columns, words: [5]}
