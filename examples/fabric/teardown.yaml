sends:
  - {pe: [0, 0], color: data, words: [1, 2, <teardown>]}
  - {pe: [0, 0], color: data, resume: true, words: [3, 4]}
  - {pe: [1, 0], color: data, resume: true, cycle: 10}
  - {pe: [1, 0], color: data, resume: true, rule: "[L>C]"}
