// A second embedding, of which each layer takes its own part. See `PerLayerEmbedding` in
// models/description.py.
#pragma once

#include "../workspace.h"

namespace paceline {

class PerLayerInputs {
 public:
  PerLayerInputs(const Model& model, Workspace& work) : model_(model), work_(work) {}

  // `embedded` is the hidden state before the first layer.
  void begin_step(const std::vector<int>& tokens, const Rows<float>& embedded);

  // Row i of `hidden` is that of the step's token kept[i].
  void run(int layer, const Rows<float>& hidden, const std::vector<int>& kept,
           const Residual& residual);

 private:
  const Model& model_;
  Workspace& work_;
  Rows<float> embedded_, looked_up_;  // [token of the step]
  Rows<float> projected_, gates_;     // [kept token]
  Rows<float> scratch_;               // [thread]
};

}  // namespace paceline
