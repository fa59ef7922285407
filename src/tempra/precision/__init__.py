"""Reduced precision. The builder makes two calls into this package:

- `options.PrecisionOptions.applied` turns the caller's options into build settings. It resolves
  `overrides`, runs `calibration` and meets the accuracy `budget`.
- `plan.plan_precisions` follows those settings for one target. It inserts Q/DQ (`quantizer`), makes
  8-bit products of them (`rewrites`), chooses what is in `half_precision`, converts the `weights`,
  and records the outcome for each node (`layers`). `narrow` keeps quantized weights packed,
  and brings them whole to their products.

`interface` says what the package needs in return, from a back end and from the builder.
"""
