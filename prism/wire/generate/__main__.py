from prism.wire.generate import generated_files
from prism.wire.generate.schema import REPOSITORY

for path, text in generated_files().items():
    (REPOSITORY / path).write_text(text, encoding="utf-8")
    print(path)
