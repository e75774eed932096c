// Tells speech from a room's noise by its levels, as deploy/speech/levels.py does.
#pragma once

#include "speech/pcm.h"

enum { STEP = SAMPLE_RATE / 10, WINDOW = STEP / 5, BANDS = 4, CHANGE_STEPS = 5 };

// One step's power in each band, relative to full scale.
typedef struct {
  double bands[BANDS], total;
} Powers;

typedef struct {
  double window[WINDOW], cosines[WINDOW], scale;
} Meter;

void open_meter(Meter *meter);
Powers measure_step(const Meter *meter, const float *samples);

// These take `count` steps.
bool has_changes(const Powers *powers, size_t count);
bool is_audible(const Powers *powers, size_t count);
bool is_breath(const Powers *powers, size_t count, const float *samples);
