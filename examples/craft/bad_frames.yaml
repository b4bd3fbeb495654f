# A good context, then frames that each break one rule.
frames:
  - stage: {transaction_id: 1, element_count: 2}
  - ack: {transaction_id: 1}
  - commit: {transaction_id: 2}
  - ack: {transaction_id: 2}
  - data: {values: [1, 2], version: 0x21}                     # V1
  - data: {values: [1, 2]}                                    # V2
    append: "00"
  - data: {values: [1, 2], reserved: 1}                       # V4
  - commit: {control_command: 9}                              # V5
  - commit: {fragment_count: 2}                               # V6
  - stage: {maximum_terms: 0}                                 # V10
  - data: {values: [1, 2], flags: [last, accumulation_inexact]}  # V16
  - data: {groups: [{format: auto, values: [1, 2]}]}          # V18
  - data: {values: [1, 2], element_count: 1}                  # V19
  - data: {values: [1, 2], stream_id: 11}                     # V22
  - data: {values: [1, 2], format: fp16}                      # V24
  - data: {values: [1, 2, 3]}                                 # V25
  - progress: {holes: [[8, 4]]}                               # V26
