"""Renders the pages of a PDF, as a client would itself."""

import pypdfium2


def rendered(pdf, dpi=144):
    with pypdfium2.PdfDocument(pdf) as document:
        return [page.render(dpi / 72).to_pil().copy() for page in document]
