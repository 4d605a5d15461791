"""Reading the batches of stage ul2, under T5's tokenizer."""

FIRST_SENTINEL, EOS = 32099, 1


def unpadded(batch):
    for ids, mask, labels in zip(*(batch[name].tolist() for name in ("input_ids", "attention_mask", "labels"))):
        yield ids[: sum(mask)], [label for label in labels if label != -100]


def spans_of(target):
    assert target[-1] == EOS
    spans = {}
    for index in target[:-1]:
        if index >= 32000:
            spans[index] = current = []
        else:
            current.append(index)
    return spans


def rebuilt(source, target):
    spans = spans_of(target)
    assert [index for index in source if index >= 32000] == list(range(FIRST_SENTINEL, FIRST_SENTINEL - len(spans), -1))
    assert source[-1] == EOS and all(spans.values())
    return [each for index in source[:-1] for each in spans.get(index, [index])]
