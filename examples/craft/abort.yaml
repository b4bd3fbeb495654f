# Rank 1 never sends, so the manager gives up.
frames:
  - stage: {key: 7/1/0/1/0, transaction_id: 1, element_count: 2}
  - ack: {transaction_id: 1}
  - commit: {transaction_id: 2}
  - ack: {transaction_id: 2}
  - data: {values: [1.5, -2]}
  - progress: {cumulative_element: 2, flags: complete}
  - abort: {transaction_id: 6}
    wait: 0.5
  - ack: {transaction_id: 6}
