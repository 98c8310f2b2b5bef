// Makes one vector of a text's hidden states: an embedding, or a reranker's single score.
#pragma once

#include "../workspace.h"

namespace paceline {

struct Vectors {
  std::vector<float> values;  // [text][size]
  int size;
};

class Pooler {
 public:
  explicit Pooler(Workspace& work) : work_(work) {}

  // A row for each text, which the caller fills with its pooled hidden state.
  const Rows<float>& begin_step(int texts);
  // Takes those rows through the dense layers, and scales them to length 1 if the model does.
  Vectors finish(const Pooling& pooling, int texts);

 private:
  Workspace& work_;
  Rows<float> pooled_, projected_;  // [text]
};

}  // namespace paceline
