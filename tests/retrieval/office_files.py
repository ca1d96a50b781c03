"""Office files and PDFs with what is hard to read: merged cells, charts, forms and scans."""

import io

_WORD = "http://schemas.openxmlformats.org/wordprocessingml/2006/main"
_MATH = "http://schemas.openxmlformats.org/officeDocument/2006/math"
_DRAWING = "http://schemas.openxmlformats.org/drawingml/2006"
_RELATIONS = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"
_SPACES = f'xmlns:d="{_DRAWING}/diagram" xmlns:a="{_DRAWING}/main" xmlns:r="{_RELATIONS}"'


def saved(file):
    file.save(data := io.BytesIO())
    return data.getvalue()


def picture(*lines):
    from PIL import Image, ImageDraw, ImageFont

    image = Image.new("RGB", (800, 600), "white")
    ImageDraw.Draw(image).multiline_text((40, 40), "\n".join(lines), "black", ImageFont.load_default(36), spacing=24)
    image.save(data := io.BytesIO(), "PNG")
    return io.BytesIO(data.getvalue())


def word(*paragraphs):
    """Each paragraph is given as the XML within its `w:p`."""
    import docx
    from docx.oxml import parse_xml

    file = docx.Document()
    spaces = f'xmlns:w="{_WORD}" xmlns:m="{_MATH}" xmlns:w14="http://schemas.microsoft.com/office/word/2010/wordml"'
    for paragraph in paragraphs:
        file.element.body.sectPr.addprevious(parse_xml(f"<w:p {spaces}>{paragraph}</w:p>"))
    return file


def run(text, properties=""):
    return f'<w:r><w:rPr>{properties}</w:rPr><w:t xml:space="preserve">{text}</w:t></w:r>'


def check_box(ticked):
    box = f'<w14:checkbox><w14:checked w14:val="{int(ticked)}"/></w14:checkbox>'
    return f"<w:sdt><w:sdtPr>{box}</w:sdtPr><w:sdtContent>{run('☐☒'[ticked])}</w:sdtContent></w:sdt>"


def filled(table, rows):
    for number, row in enumerate(rows):
        for column, text in enumerate(row):
            table.cell(number, column).text = text
    return table


def workbook(rows, merged=(), finish=lambda book, sheet: None):
    from xlsxwriter import Workbook

    with Workbook(data := io.BytesIO()) as book:
        sheet = book.add_worksheet("Sales")
        for cells in merged:
            sheet.merge_range(cells, "")
        for number, row in enumerate(rows):
            sheet.write_row(number, 0, row)
        finish(book, sheet)
    return data.getvalue()


def slide(title=None):
    from pptx import Presentation

    deck = Presentation()
    page = deck.slides.add_slide(deck.slide_layouts[5 if title else 6])
    if title:
        page.shapes.title.text = title
    return deck, page


def _smart_art(part, new_part, uri, texts):
    """Give a part the model of a diagram, and return the graphic that shows it."""
    points = "".join(
        f'<d:pt modelId="{number}"><d:t><a:p><a:r><a:t>{text}</a:t></a:r></a:p></d:t></d:pt>'
        for number, text in enumerate(texts)
    )
    kind = "application/vnd.openxmlformats-officedocument.drawingml.diagramData+xml"
    model = f"<d:dataModel {_SPACES}><d:ptLst>{points}</d:ptLst></d:dataModel>".encode()
    relation = part.relate_to(new_part(uri, kind, package=part.package, blob=model), f"{_RELATIONS}/diagramData")
    return (
        f'<a:graphic><a:graphicData uri="{_DRAWING}/diagram"><d:relIds r:dm="{relation}"/></a:graphicData></a:graphic>'
    )


def add_smart_art_to_word(file, *texts):
    from docx.opc.packuri import PackURI
    from docx.opc.part import Part
    from docx.oxml import parse_xml

    graphic = _smart_art(file.part, Part, PackURI("/word/diagrams/data1.xml"), texts)
    inline = f'<inline xmlns="{_DRAWING}/wordprocessingDrawing">{graphic}</inline>'
    file.paragraphs[-1]._p.append(parse_xml(f'<w:r xmlns:w="{_WORD}" {_SPACES}><w:drawing>{inline}</w:drawing></w:r>'))


def add_smart_art(page, *texts):
    from pptx.opc.package import Part
    from pptx.opc.packuri import PackURI
    from pptx.oxml import parse_xml

    graphic = _smart_art(page.part, Part, PackURI("/ppt/diagrams/data1.xml"), texts)
    frame = f"""<p:graphicFrame {_SPACES}
        xmlns:p="http://schemas.openxmlformats.org/presentationml/2006/main">
      <p:nvGraphicFramePr><p:cNvPr id="9" name="Diagram"/><p:cNvGraphicFramePr/><p:nvPr/></p:nvGraphicFramePr>
      <p:xfrm><a:off x="0" y="2000000"/><a:ext cx="900000" cy="900000"/></p:xfrm>
      {graphic}
    </p:graphicFrame>"""
    page.shapes._spTree.append(parse_xml(frame))


def form():
    """A filled PDF form, whose fields have values and no stored appearance, as many programs leave them."""
    text = "BT /F 12 Tf 50 700 Td (Name:) Tj 0 -30 Td (Insured) Tj 0 -30 Td (Smoker) Tj ET"
    field = "<</Type/Annot/Subtype/Widget/F 4/P 3 0 R{}>>".format
    looks = "/AP<</N<</Yes 8 0 R/Off 8 0 R>>>>"
    objects = [
        "<</Type/Catalog/Pages 2 0 R/AcroForm<</Fields[5 0 R 6 0 R 7 0 R]/DA(/Helv 12 Tf 0 g)>>>>",
        "<</Type/Pages/Kids[3 0 R]/Count 1>>",
        "<</Type/Page/Parent 2 0 R/MediaBox[0 0 612 792]/Contents 4 0 R/Annots[5 0 R 6 0 R 7 0 R]"
        "/Resources<</Font<</F<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>>>>>>>",
        f"<</Length {len(text)}>>stream\n{text}\nendstream",
        field("/FT/Tx/T(name)/V(Ada Lovelace)/Rect[100 695 300 715]"),
        field(f"/FT/Btn/T(insured)/V/Yes/AS/Yes{looks}/Rect[30 668 42 680]"),
        field(f"/FT/Btn/T(smoker)/V/Off/AS/Off{looks}/Rect[30 638 42 650]"),
        "<</Subtype/Form/BBox[0 0 12 12]/Length 0>>stream\n\nendstream",
    ]
    body = "".join(f"{number} 0 obj\n{each}\nendobj\n" for number, each in enumerate(objects, 1))
    return f"%PDF-1.7\n{body}trailer<</Root 1 0 R>>\n%%EOF".encode()
