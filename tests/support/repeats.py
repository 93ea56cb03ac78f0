"""How SGLang's clients ask for a ban on repeated n-grams."""

import json

# What `DeepseekOCRNoRepeatNGramLogitProcessor.to_str()` pickles.
PICKLED = (
    b"\x80\x04\x95Y\0\0\0\0\0\0\0\x8c*sglang.srt.sampling.custom_logit_processor\x94"
    b"\x8c&DeepseekOCRNoRepeatNGramLogitProcessor\x94\x93\x94."
)


def processor(pickled=PICKLED):
    return json.dumps({"callable": pickled.hex()})
