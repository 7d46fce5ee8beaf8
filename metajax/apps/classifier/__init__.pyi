from .heads import CALIBRATED as CALIBRATED
from .heads import Calibration as Calibration
from .heads import calibrate as calibrate
from .heads import cosine_head as cosine_head
from .heads import familiarity as familiarity
from .sheet import contact_sheet as contact_sheet
