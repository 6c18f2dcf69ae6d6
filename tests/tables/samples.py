"""Small tables, and plain views of a lineage to compare with answers worked out by hand."""

import io

import openpyxl

TRACKS = """\
id,parent_id,frame,x,y,z,name,pha-4
1,,0,10.5,20.25,3,AB,1200.5
2,1,1,11.5,1020.125,3.5,AB,0.5
3,2,2,-9.75,21.5,4,ABa,15000
4,2,2,13,19.5,2.5,ABp,
1005,-1,1,30.5,22,5.5,Zellé 1,7
1006,1005,3,31.5,23,6.5,Zellé 1,8.25
"""
POINTS = "id,x,y,z,name,pha-4\n1,1,2,3,E,10\n2,4,5,6,MS,200\n3,7,8,1,,30\n"
CD = """\
cellTime,cell,time,none,blot,z,x,y
E:3,E,3,1,30,1.5,10,20
EMS:1,EMS,1,2,10,1,10,20
EMS:2,EMS,2,3,20,1,10,20
Ea:5,Ea,5,4,40,2,10,20
Ep:5,ep,5,5,50,2,12,20
Nuc7:1,Nuc7,1,6,60,3,14,20
polar1:1,polar1,1,7,70,3,16,20
"""
SPOTS = """\
LABEL,ID,TRACK_ID,POSITION_X,POSITION_Y,POSITION_Z,POSITION_T,FRAME,RADIUS,VISIBILITY
Label,Spot ID,Track ID,X,Y,Z,T,Frame,Radius,Visibility
,,,(nm),(nm),(nm),(sec),,(nm),
ID12,12,0,1000,0,0,90,1,500,1
AB,11,0,1000,0,0,0,0,500,1
ID13,13,0,2000,0,0,180,2,500,1
ID14,14,0,3000,0,0,180,2,500,1
ID15,15,0,3000,0,0,270,3,500,0
"""
EDGES = """\
LABEL,SPOT_SOURCE_ID,SPOT_TARGET_ID,LINK_COST
Label,Source spot ID,Target spot ID,Edge cost
a,11,12,0.1
b,13,12,0.2
c,12,14,0.3
d,14,15,0.4
"""


def workbook(*sheets):
    book, file = openpyxl.Workbook(), io.BytesIO()
    for number, rows in enumerate(sheets):
        sheet = book.create_sheet() if number else book.active
        if rows and len(rows[0]) == 1 and len(sheets) > 2:  # a title names the sheet, as in Imaris
            sheet.title = rows[0][0]
        for row in rows:
            sheet.append(row)
    book.save(file)
    return file.getvalue()


def by_id(lineage, values):
    return dict(zip(lineage.source_ids.to_pylist(), values, strict=True))


def parents(lineage):
    """Each linked nucleus's predecessor, by their ids in the source."""
    ids = lineage.source_ids.to_pylist()
    return {ids[row]: ids[before] for row, before in enumerate(lineage.predecessor) if before >= 0}


def names(lineage):
    return by_id(lineage, lineage.cells.name[lineage.cell])


def positions(lineage):
    return by_id(lineage, lineage.position.tolist())
