// External weights: IREE parameter archives (.irpa), mapped and used in place.
#pragma once

// Takes "SCOPE=FILE", or "FILE" for the unnamed scope.
void open_parameters(const char *argument);
