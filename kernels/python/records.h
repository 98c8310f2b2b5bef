// Reads Python's records into native ones, by the same field names.
#pragma once

#include <nanobind/nanobind.h>

#include "../model.h"

namespace paceline {

MixerShape read_mixer_shape(nanobind::handle mixer);
Model read_model(nanobind::handle packed);
EncoderModel read_encoder_model(nanobind::handle packed);

// Each row's readouts come in order: its scored prompt tokens, and then its draw.
Step read_step(nanobind::handle step);
TextStep read_text_step(nanobind::handle step);
// The draw that follows a row's own tokens and then `drafts`.
Readout read_draw(nanobind::handle row, const std::vector<int>& drafts = {});

}  // namespace paceline
